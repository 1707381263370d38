"""A model-labelled set: 144 short documents, and conversations whose last question one of them answers.

Each of three fields has 12 subjects with a document on each of 4 topics, so a question that names only its topic, or
only its subject, cannot single one out.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    name: str
    # `{s}` is the subject, and `{n}` a number that differs between subjects.
    text: str
    in_full: str
    follow_up: str


@dataclass(frozen=True)
class Field:
    subjects: list[str]
    opening: str
    introduction: str
    # A question that names no subject, and an answer that names one.
    advice: tuple[str, str]
    topics: list[Topic]


@dataclass(frozen=True)
class Case:
    kind: str
    # Questions and their answers.
    earlier: list[tuple[str, str]]
    question: str
    in_full: str
    document: str


def _topics(table: str) -> list[Topic]:
    return [Topic(*block.strip().split("\n")) for block in table.strip().split("\n\n")]


BIKES = """
warranty
The frame of the {s} is guaranteed for {n} years against faults in manufacture. Tyres and brake pads are not covered.
How long is the warranty of the {s}?
How long is its warranty?

sizes
The {s} comes in {n} frame sizes, for riders from 155 to 198 cm tall. Between two sizes, take the smaller.
Would the {s} fit someone who is 190 cm?
Would it fit someone who is 190 cm?

servicing
Bring the {s} to the workshop every {n} months. We true the wheels, bleed the brakes and replace a worn chain.
How often does the {s} need a service?
And how often does it need a service?

delivery
The {s} ships within {n} working days, in a box, with its handlebar turned. A courier brings it to the door.
When would the {s} arrive if I order today?
When would it arrive if I order today?
"""
OFFICES = """
leave
Staff in the {s} have {n} days of paid annual leave beyond the legal minimum. Five days may be carried into March.
How much holiday do people in the {s} get?
How much holiday do people there get?

parking
The {s} has {n} spaces for cars under the building. Book one at reception the day before. Bicycles go in the yard.
Can I park at the {s}?
Can I park there?

expenses
Meals on trips from the {s} are repaid up to {n}0 euros a day. Hand in receipts within a month.
What is the meal allowance in the {s}?
What about the meal allowance?

visitors
Guests of the {s} sign in on floor {n} and wear a badge. Their host fetches them and stays with them.
Where do visitors to the {s} sign in?
Where do visitors sign in?
"""
SERVICES = """
rollback
To undo a release of the {s}, redeploy the previous tag and wait {n} minutes for traffic to drain.
How do I roll back the {s}?
How do I roll it back?

on-call
Team {n} carries the pager for the {s}. If nobody answers in ten minutes, escalate to the duty manager.
Who do I page when the {s} is down?
Who do I page when that one is down?

backups
The database of the {s} is copied every night. Snapshots are kept for {n} weeks in a second region.
How long are backups of the {s} kept?
How long are the backups kept?

limits
The {s} accepts {n}00 requests a second from each client, and answers 429 beyond that.
Does the {s} have a rate limit?
Is there a rate limit?
"""
MODELS = "Fjord Delta Mesa Tundra Harbor Summit Willow Comet Atlas Breeze Canyon Pilot"
CITIES = "Oslo Lisbon Dublin Prague Milan Ghent Tartu Lyon Graz Porto Malmo Leeds"
SYSTEMS = "billing checkout catalog login invoice gateway mailer ledger pricing upload export audit"
FIELDS = [
    Field(
        [f"{name} bike" for name in MODELS.split()],
        "Tell me about the {s}.",
        "The {s} is a light aluminium model with disc brakes and eleven gears, made for commuting and weekend rides.",
        ("Which model would you suggest for hills?", "I would take the {s}: it is light and has low gears."),
        _topics(BIKES),
    ),
    Field(
        [f"{name} office" for name in CITIES.split()],
        "I am moving to the {s} next month. What is it like?",
        "About eighty people work in the {s}, mostly in sales and support. It is a short walk from the main station.",
        ("Where does the design team sit?", "The design team works in the {s}."),
        _topics(OFFICES),
    ),
    Field(
        [f"{name} service" for name in SYSTEMS.split()],
        "What does the {s} do?",
        "The {s} is written in Go, runs as six replicas in two zones, and is called by the web and mobile apps.",
        ("What caused last night's alerts?", "They came from the {s}, which ran out of connections."),
        _topics(SERVICES),
    ),
]


def _name(subject: str, topic: Topic) -> str:
    return f"{subject}-{topic.name}.md".replace(" ", "-")


def _text(field: Field, subject: str, topic: Topic) -> str:
    return topic.text.format(s=subject, n=2 + field.subjects.index(subject) % 8)


def documents() -> dict[str, str]:
    return {
        _name(s, topic): _text(field, s, topic) for field in FIELDS for s in field.subjects for topic in field.topics
    }


def cases(seed: int) -> Iterator[Case]:
    """One of each kind for each subject."""
    pick = random.Random(seed)
    for field in FIELDS:
        for subject in field.subjects:
            yield from _cases_about(subject, field, pick)


def _cases_about(subject: str, field: Field, pick: random.Random) -> Iterator[Case]:
    topic, second, third = pick.sample(field.topics, 3)
    other = pick.choice([each for each in field.subjects if each != subject])
    far = pick.choice([each for each in FIELDS if each is not field])

    def introduced(field: Field, subject: str) -> tuple[str, str]:
        return field.opening.format(s=subject), field.introduction.format(s=subject)

    def asked(subject: str, topic: Topic) -> tuple[str, str]:
        return topic.in_full.format(s=subject), _text(field, subject, topic)

    def followed(topic: Topic) -> tuple[str, str]:
        return topic.follow_up, _text(field, subject, topic).replace(subject, subject.split()[1])

    in_full, opening = topic.in_full.format(s=subject), introduced(field, subject)
    advice = field.advice[0], field.advice[1].format(s=subject)
    for kind, earlier, question in [
        ("The subject was in the last question", [opening], topic.follow_up),
        ("It was in the last answer alone", [advice], topic.follow_up),
        ("It was last named three turns back", [opening, followed(second), followed(third)], topic.follow_up),
        ("It had just replaced another subject", [introduced(field, other), asked(subject, second)], topic.follow_up),
        ("The last question again, of another subject", [asked(other, topic)], f"And the {subject}?"),
        ("A change of subject, asked in full", [introduced(field, other), asked(other, second)], in_full),
        ("A change of field, asked in full", [introduced(far, pick.choice(far.subjects))], in_full),
    ]:
        yield Case(kind, earlier, question, in_full, _name(subject, topic))
