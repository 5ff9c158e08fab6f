"""The task that each program here gives to its library.

A program takes the model's name, and finds the server by OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import json
import sys

MODEL = sys.argv[1]
INSTRUCTIONS = "Use the tool, and then answer in one sentence."
QUESTION = "What is the weather in Paris?"
_cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    _cities.append(city)
    return f"It is 17 degrees and foggy in {city}."


def report(way, answer):
    """Print how one conversation went."""
    print("REPORT", json.dumps({"way": way, "cities": _cities, "answer": answer}), flush=True)
    _cities.clear()
