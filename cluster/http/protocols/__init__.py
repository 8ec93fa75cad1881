"""The API protocols: OpenAI's completions, chat completions and Responses, and Anthropic's messages.

Each `*_requests.py` validates a protocol's bodies and translates them into a `Generation`. Each `*_replies.py` writes
the reply's deltas in that protocol's shape. Docstrings of the body and reply classes appear in the OpenAPI document.
"""
