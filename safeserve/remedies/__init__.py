"""From the attempts so far to the next settings, or to the reason why there are none. No I/O.

    attempts --learn--> costs --predict(settings)--> cache and chance --price--> the cheapest untried settings

`learn` corrects the budget's estimate with every figure that vLLM has logged. `predict` plays a start under those
costs. `search` tries the values in `knob_table`, and takes the settings with the lowest price, counting the launches
that they are likely to waste. `cures` holds the failures that are not about bytes on the GPU, and `choose` decides
which of the two applies.

An example. vLLM runs out of memory in warm-up, with 2 GiB of room for a step that should take 0.6. The log shows
neither how much more the step wanted nor why, so `learn` keeps a list of guesses: that the excess grows with the
sequences, the batched tokens, the context or nothing, each at several sizes. A quarter of the sequences passes under
most guesses of the first kind, and a lower utilization under the smaller ones of every kind. The cache could hold only
40 requests anyway, so 64 sequences cost little, and the search takes them with a little more room. If that fails too,
the guesses under which it would have passed are struck out, and the next search leans on those that are left.
"""
