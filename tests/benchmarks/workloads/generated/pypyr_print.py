def run_step(context):
    print(context["count"])
