"""A model's deployment, which turns text into tokens, sends them to a group of workers, and turns the reply into text.

To follow one request, read these in order:

1. `deployment.py` receives a call (see `calls.py` and `messages.py`) from a gateway, and `service.py` queues it.
2. `model.py` tokenises and checks it, and makes one engine request for each choice. `chat/` applies the chat template,
   and `grammars.py` writes the grammar for structured output.
3. `reply.py` runs the choices concurrently and gathers their output into deltas.
4. `replicas.py` sends each choice to a group, which `router.py` picks, and moves it if that group is lost.
5. `connection.py` submits it to that group and brings its tokens back.
6. `choice.py` turns the tokens into text, reasoning and tool calls. `text.py` detokenises them and finds stop strings,
   and `parsers/` holds the tool and reasoning parsers.
"""
