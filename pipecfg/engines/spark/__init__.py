"""The distributed engine. Spark moves and groups the rows; where its semantics differ, its workers run Polars.

The driver lists a large table's files, samples their heads and commits. It also gets the distinct values of a guessed
float that is a key, and of text that is read by its value. A load's batch by a column goes through its disk, and the
rising column must fit in its memory. The task that joins a file's parts in a store needs twice their size on its disk.
A local path needs workers that see it at the same place, and that may open the driver's private folders there.
"""
