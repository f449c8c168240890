def run_step(context):
    context["count"] = context.get("count", 0) + 1
