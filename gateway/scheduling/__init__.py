"""Decides where and when each request runs. It does no I/O and reads no clock.

Five nouns carry the design:

- A **job** is one request, with its SLO and its slack (`job`).
- The **ledger** books every job on a backend, and is the only thing that counts load (`ledger`).
- Each backend has a **latency model**, learned from the times of its tokens (`latency`).
- A **policy** reads the ledger and proposes starts and moves (`policies`).
- The **scheduler** is the one object that a driver talks to (`scheduler`). Beside it, a
  `mirror` books other replicas' jobs.

Events come in, in the past tense, each with its time in seconds. Decisions go out, in the
imperative. The live gateway and the simulator drive the same object.
"""
