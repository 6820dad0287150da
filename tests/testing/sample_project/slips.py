"""Mistakes that the type checker must catch."""

from shop import ImportProducts, app


async def misuse() -> str:
    ImportProducts(supplier_id="seven")  # error: arg-type
    ImportProducts()  # error: call-arg
    app.lifespan(concurrency="ten")  # error: arg-type
    await ImportProducts(7).dispatch(dealy=5)  # error: call-arg
    return await (await ImportProducts(7).dispatch()).result()  # error: return-value
