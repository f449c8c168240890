async def double(request=None, default=5):
    number = default if request is None else request.get("number")
    if type(number) is not int:
        return {"success": False, "error": f"{number!r} is not a whole number"}
    return {"success": True, "number": number, "doubled": number * 2}
