"""Finds the recorded exchange that answers a request, and explains a miss when there is none.

Two requests match if they have the same content apart from their volatile values. A volatile value is one
that may change from run to run: a loopback port, a secret's placeholder, or whatever the `volatile` option
selects. In this package "today" means the current run, as opposed to the recording.

The modules, in the order in which a request meets them:

- `volatile` compiles the `volatile` option and finds volatile values in text. Each one found is a `Slot`.
- `machine` treats the recording's folders, user and host as equal to today's.
- `keys` reduces a request to a `Key`: a digest of everything that must be equal, plus its slots.
- `headers` says which headers are noise, and puts the others in the form in which they are compared.
- `matcher` looks up the recorded exchanges with that digest, and tracks which have been served.
- `bindings` decides whether today's slots may stand for the recorded ones, and remembers each pairing.
- `expiry` keeps the expiry times in served replies ahead of the clock.
- `differences` and `misses` compare a request with the nearest recorded one and write the miss message.
- `causes` reduces differences to a cause that many evals share, and says whether a model would read them.
- `todays_date` points out a recording that will stop matching tomorrow.

The rules:

- The method, URL, query, headers and body are matched, or a function's name, arguments and `self`. Headers
  that are known noise, the order of JSON keys and the values of idempotency keys are not.
- Each exchange is served once. Different requests may arrive in any order, and identical requests get their
  replies in the recorded order. Only a retry after a fault, a restart, a fork and MCP housekeeping can get
  an exchange again.
- Volatile values are renamed, not ignored. Values that were equal must stay equal, values that differed must
  stay different, and the dates and timestamps that move must move together.
- A value that the agent got from an earlier reply is never volatile, so the agent must repeat it exactly.
- Tool-call ids count only by their order of appearance, so new ids match but a wrong pairing does not.
- A served reply is rewritten to carry today's values.

A wrong match lets a broken agent pass, so the matcher reports a miss whenever it is in doubt.
"""
