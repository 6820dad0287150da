"""Admission at gates, for any owner: the run of a job, or a caller of `acquire`. docs/admission.md explains it."""
