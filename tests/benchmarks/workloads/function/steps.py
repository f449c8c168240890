def add_tax(orders):
    return orders.assign(gross=orders["o_totalprice"] * 1.19, urgent=orders["o_orderpriority"].str.startswith("1"))
