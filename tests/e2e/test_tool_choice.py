"""A model whose template knows no tools calls one when it needs to, and otherwise answers in text."""

import pytest

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Gets the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CITY_BY_QUESTION = {
    "What is the weather in Paris?": "Paris",
    "Is it raining in Tokyo right now?": "Tokyo",
    "How hot is it in Cairo today?": "Cairo",
    "Do I need an umbrella in London today?": "London",
    "Tell me the current weather in Lima.": "Lima",
    "What's the temperature in Oslo at the moment?": "Oslo",
    "Is it snowing in Toronto?": "Toronto",
    "Check the weather for Nairobi, please.": "Nairobi",
    "How windy is Chicago today?": "Chicago",
    "I'm about to land in Sydney. What is it like outside?": "Sydney",
    "What is 2+2?": None,
    "Who wrote Hamlet?": None,
    "What is the capital of Italy?": None,
    "Say hello in Spanish.": None,
    "How many days are in a week?": None,
    "Name three fruits.": None,
    "What does CPU stand for?": None,
    "Tell me a short joke.": None,
    "Which planet is the largest?": None,
    "Thanks, that is all for today.": None,
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_it_calls_the_tool_only_when_the_question_needs_it(start_server):
    server = start_server("--model", MODEL, "--parallel", 1, "--max-context", 512)

    def is_right(question, city):
        request = {"model": MODEL, "messages": [{"role": "user", "content": question}], "temperature": 0}
        request |= {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 40 if city else 16}
        message = server.http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
        print(question, message)
        calls = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
        if city:
            return len(calls) == 1 and city in calls[0]
        return not calls and bool(message["content"]) and "<tool" not in message["content"]

    wrong = [question for question, city in CITY_BY_QUESTION.items() if not is_right(question, city)]
    assert len(wrong) <= 4, wrong
