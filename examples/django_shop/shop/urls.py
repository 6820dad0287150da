from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from .jobs import ChargeOrder, SendReceipt
from .models import Order

IN_STOCK = {"teapot", "kettle"}


@require_POST
def place_order(request):
    with transaction.atomic():
        order = Order.objects.create(sku=request.POST.get("sku", ""), email=request.POST.get("email", ""))
        ChargeOrder(order.id).dispatch_sync()
        if order.sku not in IN_STOCK:
            transaction.set_rollback(True)  # The job goes with the order.
            return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.id}, status=201)


@require_POST
async def resend_receipt(request, order_id):
    ref = await SendReceipt(order_id).dispatch()
    return JsonResponse({"job": ref.id}, status=202)


urlpatterns = [path("orders/", place_order), path("orders/<int:order_id>/receipt/", resend_receipt)]
