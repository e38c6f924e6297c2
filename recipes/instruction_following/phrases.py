"""The words and phrases that constraints ask for. There are many, so that a model learns to copy and not to recite."""

from random import Random

from instruction_following.text import lines_of, words_of

COMMON_WORDS = words_of("""
also very people many can will your with that have more about important help way like
""")

KEYWORDS = words_of("""
patience courage balance history nature energy freedom wonder travel family music silence winter summer rain light
science art friendship progress tradition change risk luck effort memory hope trust curiosity health wealth time gold
silver thunder ice fire water stone glass paper magic mystery adventure teamwork discipline comfort danger beauty
humor justice peace power speed strength wisdom youth knowledge practice quality safety success failure sunshine
darkness harmony chaos order growth culture language logic design strategy research evidence innovation breakfast
dinner traffic weather laughter kindness honesty ambition gravity oxygen steel velvet cinnamon pepper rivers forests
islands bridges castles gardens engines lanterns mirrors puzzles rainbows shadows dragons pirates
""")

MENTIONS = [
    "It also brings {} to mind.",
    "In the end it is about {}.",
    "There is room for {} here too.",
    "Think of {} as well.",
    "It has much to do with {}.",
    "Do not forget {}.",
]

BLANKS = ["at [address]", "on [date]", "in [city]", "by [phone number]", "through [website]", "from [company]"]

OPENINGS = lines_of("""
Here is my answer.
Good question!
Let me explain.
Well then.
Listen closely.
To put it simply:
Dear reader:
Thanks for asking.
In my view:
Hello there!
Here we go.
Picture this.
First things first.
Of course!
""")

ENDINGS = lines_of("""
I hope that helps.
That is all for now.
Thank you for reading.
Good luck!
What do you think?
The end.
Have a great day.
Do you want to know more?
See you next time.
Enjoy!
Feel free to ask me again.
Does that make sense?
Take care.
Now it is your turn.
Tell me if I missed something.
Stay curious.
Can I do more for you?
Write back soon.
And that is the whole story.
Shall we go on?
""")

FRAMES = ["Here is to {} and {}!", "No {} without {}.", "May you find {} and {}.", "Why not {} or {}?", "Ah {} and {}."]


def phrase(stock: list[str], rng: Random) -> str:
    """One of the stock phrases or, as often, a new one."""
    return rng.choice(stock) if rng.random() < 0.5 else rng.choice(FRAMES).format(*rng.sample(KEYWORDS, 2))
