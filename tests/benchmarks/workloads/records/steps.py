def label(order):
    order["urgent"] = "yes" if order["o_orderpriority"].startswith("1") else "no"
    order["o_clerk"] = order["o_clerk"].upper()
    return order
