"""Decides how each call of a recording is answered, so that nothing is paid for or done twice.

A *refresh* is `record="missing"` on an existing cassette.

| Call                        | In a refresh                                  | Module    |
|-----------------------------|-----------------------------------------------|-----------|
| A pinned step               | Gets its recorded reply, whatever it asks     | `pins`    |
| Anything that still matches | Is served from the cassette, or from a draft  | `source`  |
| A recorded effect, again    | Is served, although its key or its id is new  | `effects` |
| A changed model request     | Goes to the live model                        | `source`  |
| A new read                  | Really runs, with real credentials            | `logins`  |
| A new or changed effect     | Is refused, unless `allow_effects` is set     | `source`  |

A first recording has no cassette, so its effects really run. Afterwards, `restoring` gives the new cassette
the old one's ids and times wherever nothing else has changed, which keeps its diff small.
"""
