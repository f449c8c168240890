import csv

from steps import label

with open("data/orders.csv", newline="") as source, open("out/orders.csv", "w", newline="") as target:
    reader = csv.DictReader(source)
    writer = csv.DictWriter(target, [*reader.fieldnames, "urgent"], lineterminator="\n")
    writer.writeheader()
    for order in reader:
        writer.writerow(label(order))
