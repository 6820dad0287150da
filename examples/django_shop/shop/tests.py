from django.test import TestCase

from queuety_async.testing import FakeQueue

from .jobs import ChargeOrder


class OrderTests(TestCase):
    def test_an_order_is_accepted(self):
        self.assertEqual(self.client.post("/orders/", {"sku": "teapot"}).status_code, 201)

    def test_an_order_is_charged(self):
        with FakeQueue() as fake:
            response = self.client.post("/orders/", {"sku": "teapot"})
        fake.assert_dispatched(ChargeOrder(response.json()["order"]))
