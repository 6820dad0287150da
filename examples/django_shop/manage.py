"""A Django shop. With the PG* variables set for your database:

python manage.py migrate
gunicorn shop.wsgi --threads 8 --preload
queuety-async worker
curl -X POST localhost:8000/orders/ -d sku=teapot -d email=ada@example.com
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
