"""Turns loops over layers that are split into stages into pipelines.

while i < 8:                          manual along "stage":
    x = layer(x, weights[i])    ->        while tick < 11:
                                              if busy: x = own layers(new micro-batch or x)
                                              x = collective_permute(x)

stages.py       which loops have stages, and along which mesh axes
microbatches.py the dimensions that a loop can be cut along
jobs.py         the jobs of a pipeline: one loop alone, or two joined with the head between them
saved.py        what a stage keeps between a micro-batch's forward and backward job
manual.py       the region in which each stage has its own values
state.py        what a stage carries from tick to tick
work.py         what each job computes
ticks.py        the loop over the ticks of a `Timetable`
whole_sums.py   what needs whole sums, and so follows the last tick
rewrite.py      puts these together for a graph
candidates.py   for auto-sharding, the loops that could have stages
choose.py       the schedule and the number of micro-batches, by the simulator
"""
