"""Ordinary tasks, for a run that brings none: every request about every topic."""

REQUESTS = """
Explain why people care about {}.
Write a short poem about {}.
Write a blog post about {}.
What should a beginner know about {}?
Give me some advice on {}.
Describe {} to a child.
Write an email to my friend about {}.
Tell me a story that involves {}.
What are the pros and cons of {}?
Write an advertisement for a course on {}.
I have to give a talk on {} tomorrow. What could I say?
Can you tell me some interesting facts about {}?
Summarize the history of {}.
Write a social media post about {}.
My sister has just become interested in {}, and I know nothing about it. Help me understand it.
Draft a proposal for a school project on {}.
Write a funny song about {}.
How has {} changed in the last hundred years?
Compose a letter to the local newspaper about {}.
What is a common mistake that people make about {}?
I am writing a book on {}. Could you suggest an opening for it?
Write a review of a documentary on {}.
Pretend that you are a tour guide, and talk about {}.
Is it worth learning about {}? Why?
Write a cover letter for a job that has to do with {}.
Plan a weekend for someone who loves {}.
Create a riddle about {}.
Write a news report on {} for a general audience.
""".strip().splitlines()

TOPICS = """
gardening, chess, jazz, the Roman Empire, solar power, baking bread, running, photography, the Moon, coffee, camping,
recycling, origami, basketball, the printing press, bird watching, electric cars, yoga, the Amazon rainforest, pottery,
saving money, public libraries, sailing, video games, beekeeping, ancient Egypt, cycling, the internet, sleep, tea,
mountain climbing, Italian cooking, remote work, the violin, astronomy, swimming, knitting, space travel, farming,
the Olympic Games, painting, first aid, the ocean, train travel, programming, theatre, dog training, chocolate, Japan,
meditation, architecture, vaccination, fishing, the stock market, poetry, skiing, robotics, volunteering, football,
climate change, ballet, woodworking, the Middle Ages, cheese, public speaking, archaeology, surfing, democracy, cinema,
healthy eating, the piano, mathematics, Iceland, fashion, job hunting, wind energy, philosophy, tennis, aviation, Mars
""".replace("\n", " ").split(",")

TASKS = [request.format(topic.strip()) for request in REQUESTS for topic in TOPICS]
