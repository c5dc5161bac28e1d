"""packcall beside other ways to call a function in another process. Run `make bench`.

rows       what is measured, and the targets
workloads  the timed loops for `add` and tensors, and the checks of their results
values     those for other values
kinds      those for other kinds of call
conditions those for pauses, crowds and faults
peers      a server and a client for each system
measure    the rounds
rig        the processes that run them
relay      a link with delay, which can go silent
report     Markdown tables
chart      one picture
"""
