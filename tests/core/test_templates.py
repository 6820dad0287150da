"""`tenant` and `in_order` as class keywords are templates over the job's fields."""

from dataclasses import dataclass

import pytest

from queuety_async import Job


@dataclass
class Shop:
    region: str


class Sync(Job, tenant="{shop.region}", in_order="order:{number:04}"):
    shop: Shop
    number: int

    async def handle(self):
        pass


@pytest.mark.parametrize("option", ["tenant", "in_order"])
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{shop}", "names {shop}, which is not a field of the job: its fields are shop_id"),
        ("{}", "not a field"),
        ("{0}", "not a field"),
        ("{shop_id:{width}}", "names {width}"),
        ("{shop_id", "not a valid template"),
        ("{shop_id!x}", "no conversion !x"),
        ("", "tenant|in_order"),
    ],
)
def test_a_bad_template_is_refused_when_the_class_is_defined(option, template, words):
    with pytest.raises(ValueError, match=words):

        class Bad(Job, **{option: template}):
            shop_id: int


async def test_a_template_is_filled_in_and_inherited_and_an_option_is_plain_text(app):
    class Resync(Sync):
        pass

    info = await (await Resync(Shop("eu"), 7).dispatch()).info()
    assert (info.tenant, info.in_order) == ("eu", "order:0007")
    info = await (await Sync(Shop("eu"), 7).dispatch(tenant="{shop}", in_order="{")).info()
    assert (info.tenant, info.in_order) == ("{shop}", "{")


async def test_fields_that_make_a_bad_key_are_refused_at_dispatch(app):
    with pytest.raises(ValueError, match=r"cannot dispatch Sync: tenant='\{shop.region\}'"):
        await Sync(Shop(""), 7).dispatch()
