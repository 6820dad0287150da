"""The worker finds this module by its name."""

import logging

from django.db import connection, transaction

from queuety_async import Job, current_job
from queuety_async.middleware import RateLimited

from .models import Order

log = logging.getLogger(__name__)


class ChargeOrder(Job, max_attempts=1):
    """Blocking code, which runs in a thread."""

    order_id: int

    def middleware(self):
        return [RateLimited(100, 1, key="payments")]

    def handle(self) -> None:
        # The order, the receipt's job and the end of this job commit together.
        with transaction.atomic():
            Order.objects.filter(id=self.order_id).update(status="paid")
            SendReceipt(self.order_id).dispatch_sync()
            current_job().complete_sync(connection)

    def failed(self, error: BaseException) -> None:
        Order.objects.filter(id=self.order_id).update(status="unpaid")


class SendReceipt(Job, max_attempts=1):
    """Async code, which shares the worker with it."""

    order_id: int

    async def handle(self) -> None:
        order = await Order.objects.aget(id=self.order_id)
        log.info("sent a receipt to %r", order.email)
