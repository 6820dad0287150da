"""Chains and batches. Python stores and reads them; triggers in the database move them on."""

from .define import Batch, Chain, Flow
from .ref import FlowInfo, FlowNotFound, FlowRef, FlowStatus, current_batch, flow_of, recent_flows

__all__ = [
    "Batch",
    "Chain",
    "Flow",
    "FlowInfo",
    "FlowNotFound",
    "FlowRef",
    "FlowStatus",
    "current_batch",
    "flow_of",
    "recent_flows",
]
