"""Every tuned number that shapes a decision, with its reason. Times are in seconds.

The predictors in `predict/` keep their own: how much they remember, and where they start.
"""

# Automatic SLOs

# TTFT is so many bare steps and so many times the prompt's own prefill. TPOT is so many steps.
AUTO_TTFT_STEPS, AUTO_PREFILLS, AUTO_TPOT_STEPS = 40.0, 3.0, 3.0

# The queue

# A backend is open while its backlog is under one step and under this share of the TTFT SLO,
# so that an urgent arrival loses little to what was sent before it.
OPEN_SHARE = 0.03
# It opens this much earlier, which is about what a prompt takes to reach its engine.
REACH = 0.02
# A pass looks this far into each line, and at this many tenants, so that its cost has a bound.
LOOKAHEAD, TENANTS_AHEAD = 8, 4
# Whether the queue can make it is checked this far in, for the same reason.
HORIZON = 64
# The gate opens with any token, so the queue is looked at this often for each TTFT SLO.
LOOKS_PER_TTFT, QUICKEST_LOOK, SLOWEST_LOOK = 200, 0.01, 0.05

# Late work

# The floors: overdue work and batch work each go first for this share of the fleet's time. With no
# limit, they would make everyone late in overload. What is not used is saved for this long.
FLOOR, FLOOR_SAVED = 0.05, 60.0
# While under this share of arrivals become late, the fleet is below its goodput, and late work has
# no limit. The short memory sees a quiet spell, and the long one is not moved by a burst.
FEW_LATE, LATE_MEMORY, LONG_LATE_MEMORY = 0.07, 200, 1000
# It then goes first once it is late by this share of its SLO, on up to this share of the backends.
OVERDUE_SLOS, LATE_AT_ONCE = 0.15, 0.5
# A line's pace is that of its last so many departures.
DEPARTURES = 32
# A burst can stop a line for a while, so its pace is believed only once its head has waited this
# share of the queue timeout.
PLAIN_AFTER = 0.25

# The gate

# Streams are paced a little inside their SLO, which leaves room for errors of prediction.
PACE_MARGIN = 0.98
# A stream is credited with the tokens that all but this share of its class will still produce.
CREDIT_QUANTILE = 0.025
# While the fleet has capacity, a request that has used under this share of its slack may put no
# stream at risk.
STRICT_FOR = 0.4
# With no connector, one that is late may then put them at this risk.
LATE_RISK = 0.2
# An answer in one piece is credited with this share of the tokens that it should have by now.
UNSEEN_TRUST = 0.85
# A stream has missed already if it would end behind even at this quantile of length.
LOST_QUANTILE = 0.9
# A TPOT SLO under this many bare steps leaves too little for prefills: guarding it would cost
# most of the fleet's throughput.
TIGHTEST_GUARDED = 1.3

# Slices

# A smaller slice is not worth its call.
SMALLEST_SLICE = 32
# A slice takes at most this many times what a step leaves of the TPOT SLO. Larger ones spend the
# streams' slack at once, and then nothing can start.
SLICE_STEP = 2.0
# One request's slices can fill only every other step, for the next is sent as one ends.
SLICED_AT_ONCE = 2
# Between two slices their KV is only cached, and a fuller backend would evict it.
SLICING_WATERMARK = 0.5
# A long prefill pauses if an urgent prompt would wait this share of the tightest TTFT SLO for every
# backend, and if it has this many such SLOs to spare itself, or is late already.
URGENT_WAIT, PAUSE_SLACK = 0.3, 2.0

# Room, as shares of a backend's KV

# Above this vLLM soon has to preempt.
KV_WATERMARK = 0.95
# The watermark is lowered by this many times the swing of a few long streams, but only so far.
SWING, LOWEST_WATERMARK = 0.7, 0.7
# Batch work, and a tenant over its share, leave the rest for others.
YIELDING_WATERMARK = 0.8
# What a decode-heavy backend is counted on to hold, of its sequences too.
DECODER_FULL = 0.85
# Left to itself, the cap on KV in transfer is this share of the fleet's.
TRANSFER_SHARE = 0.1

# Roles

# The decode-heavy set shrinks only once it has been too large for this long, or it would flap.
SHRINK_AFTER = 2.0
# Under automatic SLOs there are only enough prefill-heavy ones to be this busy, over this long.
PREFILLERS_BUSY, PREFILL_MEMORY = 0.8, 60.0
# A backend whose prefills take this many times the quickest's has a slower GPU.
SLOW_GPU = 1.3
# While over half of about this many arrivals would miss TTFT on an idle fleet, all are pinned.
BORN_LATE_MEMORY = 50

# Hand-offs and moves

# With this share of its prompt cached here, a request's next turn will want this backend too.
REUSE_TO_PIN = 0.6
# With no stall limit, a seam may pause a stream for the most of: this long, this many TPOT SLOs,
# and this many times its transfer, since a slow link needs its time.
PAUSE, PAUSE_IN_TPOTS, PAUSE_IN_TRANSFERS = 0.75, 7.5, 3
# The answers that are too short for such a pause are spared it if they are this share of a class.
SHORT_QUANTILE = 0.01
# A transfer is worth it if all but this share of answers are long enough to make up its time.
TRANSFER_QUANTILE = 0.6
# A pause that could be avoided must be made up by all but this share of answers.
PAUSE_QUANTILE = 0.1
# A move's target takes no prefill until the stream has landed, or is this long overdue.
AWAITED_LONGER = 0.5
# A stream stays this long where it was moved to, so that it cannot bounce.
SETTLE = 3.0
# This many streams of a backend are priced for a move in each tick, so that its cost has a bound.
MOVES_PRICED = 4
# A stream may fill this share of the gap between two backends' KV, or the fuller would only change.
GAP_FILLED = 0.6
# A stream that declined to leave a drain, as inside held-back text, is asked again after this.
ASK_AGAIN = 0.5
# A drain's recomputes queue on their target up to this long, for a stream is silent meanwhile.
DRAIN_BACKLOG = 0.5

# Prefixes

# Hits that differ by fewer tokens than this, or by this share of what is left to compute, tie.
TIE_TOKENS, TIE_SHARE = 256, 0.1
# A request waits for its prefix no longer than this many times its prefill elsewhere.
PREFIX_PATIENCE = 3.0
# It gives up in time for that prefill with this margin, and for this many steps before it.
ELSEWHERE_MARGIN, ELSEWHERE_STEPS = 1.1, 3
# While it has time, it waits for a holder whose step is within this factor of the lightest's.
LIGHT_HOLDER = 1.1
# After this share of its TTFT SLO, it counts on fetching its prefix to another backend.
PULL_AFTER = 0.5

# Sessions

# A turn is warm where this share of it is cached.
WARM = 0.75
# Under this share of a backend's KV, a prefill evicts too little to be held back, and a context is
# too cheap to be protected.
LARGE = 1 / 28
# Whether most traffic is sessions is judged by about this many requests.
SESSION_MEMORY = 50
# Once this share of the tokens in about this many prompts is found cached, the hits that a moved
# context's second copy would evict are worth more than the move.
COMMON_REUSE, REUSE_MEMORY = 1 / 3, 200
# A context is protected for this many times the median pause between turns. Longer keeps more
# turns in SLO, but leaves GPUs idle while cold turns wait.
PROTECTED_PAUSES = 3.0
# From batch work it is protected for this quantile of the pauses, and for as long as a person may
# take to read an answer.
BATCH_WAITS_FOR, BATCH_WAITS_AT_LEAST = 0.95, 60.0
# Cold turns that are on time pass the late ones until those have waited this many `max_wait`s.
PASSED_FOR = 2.0
# After this share of its queue timeout, a cold turn starts whatever it evicts or slows.
COLD_BOUND = 0.5

# Tenants

# Usage is forgotten with this time constant, so an idle tenant banks no credit.
USAGE_MEMORY = 10.0
# A tenant counts as present for this long after its last request.
PRESENT = 60.0
# Asking for this many times both its share and what it gets puts it over its share, this long.
OVER_SHARE, OVER_SHARE_FOR = 1.15, 3.0
# Shares are worked out for no more tenants a second than this, but well within `OVER_SHARE_FOR`.
TENANTS_PER_SECOND, SLOWEST_SHARES = 250, 2.0

# Others at the same backends

# A backend is left this long for another replica's job, which is some round trips through Redis.
# If the job has not started by then, its replica saw otherwise, and it is passed over for a while.
LEAVE_FOR, PASS_OVER = 0.02, 0.1
# With this many foreign requests to each of ours, over about this many ticks, ours protect nobody.
OUTNUMBERED, FOREIGN_TICKS = 2, 20
# A fleet of up to this many backends is looked at whole in each decision.
FEW = 16
