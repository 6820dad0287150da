from django.db import models


class Order(models.Model):
    sku = models.TextField()
    email = models.TextField()
    status = models.TextField(default="placed")
