from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report

question = {"messages": [{"role": "user", "content": QUESTION}]}
models = {"": f"openai:{MODEL}", "responses, ": ChatOpenAI(model=MODEL, use_responses_api=True)}

for label, model in models.items():
    agent = create_agent(model, tools=[get_weather], system_prompt=INSTRUCTIONS)
    report(f"{label}whole", agent.invoke(question)["messages"][-1].text)
    parts = list(agent.stream(question, stream_mode=["messages", "values"]))
    last_state = [part for mode, part in parts if mode == "values"][-1]
    report(f"{label}streamed", last_state["messages"][-1].text)
