from django.test import TestCase, TransactionTestCase

from queuety_async.django import app
from queuety_async.testing import FakeQueue, drain

from .jobs import ChargeOrder
from .models import Order


class OrderTests(TestCase):
    def test_an_order_is_accepted(self):
        self.assertEqual(self.client.post("/orders/", {"sku": "teapot"}).status_code, 201)

    def test_an_order_is_charged(self):
        with FakeQueue() as fake:
            response = self.client.post("/orders/", {"sku": "teapot"})
        fake.assert_dispatched(ChargeOrder(response.json()["order"]))


class PaymentTests(TransactionTestCase):
    def test_an_order_is_paid(self):
        self.client.post("/orders/", {"sku": "teapot"})
        app.call_sync(drain, app)
        self.assertEqual(Order.objects.get().status, "paid")
