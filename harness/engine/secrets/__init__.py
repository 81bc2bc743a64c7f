"""Finds secrets and replaces them with placeholders, before anything is matched or stored.

- `rules` decides what counts as a secret, by its name, its shape or its position in a text.
- `vendors` has the formats of well-known keys, and `file_forms` the places of credentials in configuration
  files, command lines, tables and prose.
- `getters` recognises a tool whose whole result is a secret.
- `ids` gives a value that may be an id, and not a credential, a placeholder that can still be compared.
- `base64_text` and `logprobs` find the text that is encoded or spelled out in tokens.
- `stand_ins` and `private_keys` make values with the shape of a secret, for the agent to parse in a replay.
- `recorded_text` keeps a cassette matching that was redacted under earlier rules.
- `redaction` has the `Redactor`, which replaces one run's secrets and remembers them.
- `redact_option` reads the user's own list of secrets.
- `known` searches for the secrets that the redactor has already seen.
- `screening` has fast checks that let most text skip the full search.
- `scrubber` is what the pipeline uses. It also replaces the scratch folder, and restores the real values in
  replies to the agent.
- `late` goes back over the journal for values that were only recognised as secrets later.
- `vcrpy_filters` lets requests match vcrpy cassettes, whose credentials were filtered out.
"""
