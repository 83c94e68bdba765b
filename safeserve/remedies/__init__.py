"""From the attempts so far to the next settings, or to the reason why there are none. No I/O.

    attempts --learn--> costs --predict(settings)--> cache and chance --price--> the cheapest untried settings

`suspects` says what a failure accuses. `learn` corrects the budget's estimate with every figure that vLLM has logged,
and `predict` plays a start under those costs. `search` tries the values in `setting_table`, and takes the settings that
cost least by `prices`, counting the launches that they are likely to waste. `cures` holds the failures that are not
about bytes on the GPU, `repeats` those that need no change, and `choose` decides which of the three applies.

An example. vLLM runs out of memory in warm-up, in the sampler, whose logits follow the sequences. The log does not show
how much more the step wanted, so `guesses` keeps a list of sizes, most of which follow the sequences. Fewer sequences
pass under most of them, and a lower utilization under the small ones. The cache holds only 40 requests anyway, so 96
sequences cost little, and the search takes them. Fewer batched tokens would also make room, but nothing accuses them,
which costs as much as half the speed. If the sampler fails again at the same size, the sequences are acquitted and go
back to what they were.
"""
