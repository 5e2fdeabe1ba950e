"""Generate the data for the three example adapters from templates.

Every message gets an answer for each task, so one prompt suits all three adapters.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

DATA_DIR = Path(__file__).parent / "data"
TASKS = ("sql", "json", "route")
SEED = 0
TRAIN_SIZE = 640
HELD_OUT_SIZE = 60

FIRST_NAMES = """Maria James Aisha Chen Olga Tom Priya Lucas Emma Omar Sofia David Yuki Anna Ivan
Grace Pedro Nina Samuel Laura Ahmed Julia Kofi Elena Mark Fatima Hugo Alice Ravi Clara"""
LAST_NAMES = """Lopez Smith Khan Wang Petrov Brown Patel Silva Martin Hassan Rossi Miller Tanaka
Novak Kim Garcia Weber Okafor Jones Dubois Singh Costa Nguyen Clark Berg Ali Meyer Young"""
CITIES = """Berlin Paris London Madrid Rome Tokyo Boston Chicago Toronto Sydney Lisbon Vienna Oslo
Dublin Prague Seoul Cairo Denver Austin Mumbai Lima Nairobi Zurich Seattle Warsaw Athens"""
PRODUCTS = """laptop phone monitor keyboard printer camera tablet speaker kettle blender lamp desk
chair backpack watch router toaster bicycle jacket heater mirror guitar drill fan oven sofa"""
URGENT_REMARKS = ("This is urgent.", "Please hurry!", "I need help right now.", "Reply ASAP.")
RELAXED_REMARKS = ("No rush.", "It can wait.", "Whenever you have time.")


@dataclass(frozen=True)
class Message:
    text: str
    sql: str
    facts: dict[str, str | int]
    team: str
    priority: str


def pick(rng: random.Random, words: str) -> str:
    return rng.choice(words.split())


def pick_customer(rng: random.Random) -> str:
    return f"{pick(rng, FIRST_NAMES)} {pick(rng, LAST_NAMES)}"


def pick_price_bound(rng: random.Random) -> tuple[str, str, str, int]:
    """Return the bound's wording, SQL operator, JSON key and amount."""
    amount = rng.randrange(10, 1000, 5)
    wordings, operator, key = rng.choice(
        [(("over", "above"), ">", "min_amount"), (("under", "below"), "<", "max_amount")]
    )
    money = rng.choice([f"{amount} dollars", f"${amount}"])
    return f"{rng.choice(wordings)} {money}", operator, key, amount


def order_search(rng: random.Random) -> Message:
    opening, columns, intent = rng.choice(
        [
            (rng.choice(["Show the", "List all", "Find"]) + " orders", "*", "list_orders"),
            (rng.choice(["Count the", "How many"]) + " orders", "COUNT(*)", "count_orders"),
            (rng.choice(["Add up the", "Sum the"]) + " orders", "SUM(total)", "sum_orders"),
        ]
    )
    is_question = opening.startswith("How")
    phrases = [f"{opening} are there" if is_question else opening]
    conditions: list[str] = []
    facts: dict[str, str | int] = {"intent": intent}
    filters = rng.sample(["customer", "city", "amount"], rng.randint(1, 3))
    if "customer" in filters:
        facts["customer"] = customer = pick_customer(rng)
        phrases.append(
            rng.choice([f"that {customer} placed", f"from {customer}", f"by {customer}"])
        )
        conditions.append(f"customer = '{customer}'")
    if "city" in filters:
        facts["city"] = city = pick(rng, CITIES)
        phrases.append(rng.choice([f"in {city}", f"shipped to {city}"]))
        conditions.append(f"city = '{city}'")
    if "amount" in filters:
        wording, operator, key, amount = pick_price_bound(rng)
        facts[key] = amount
        phrases.append(wording)
        conditions.append(f"total {operator} {amount}")
    text = " ".join(phrases) + rng.choice(["", "?" if is_question else "."])
    sql = f"SELECT {columns} FROM orders WHERE {' AND '.join(conditions)};"
    return Message(text, sql, facts, "orders", "normal")


def product_search(rng: random.Random) -> Message:
    product = pick(rng, PRODUCTS)
    wording, operator, key, amount = pick_price_bound(rng)
    text = rng.choice(
        [
            f"Do you sell any {product} {wording}?",
            f"I am looking for a new {product} {wording}.",
            f"Which {product} models cost {wording}?",
        ]
    )
    sql = f"SELECT * FROM products WHERE name = '{product}' AND price {operator} {amount};"
    facts: dict[str, str | int] = {"intent": "find_product", "product": product, key: amount}
    return Message(text, sql, facts, "sales", "low")


def wrong_charge(rng: random.Random) -> Message:
    order, amount = rng.randrange(100, 10000), rng.randrange(10, 1000)
    text = rng.choice(
        [
            f"I was charged {amount} dollars twice for order {order}.",
            f"Order {order} shows an extra ${amount} on my card.",
            f"You billed me ${amount} too much for order {order}.",
            f"Why did I pay {amount} dollars for cancelled order {order}?",
        ]
    )
    sql = f"SELECT * FROM payments WHERE order_id = {order} AND amount = {amount};"
    facts: dict[str, str | int] = {"intent": "wrong_charge", "order": order, "amount": amount}
    return Message(text, sql, facts, "billing", "high")


def late_delivery(rng: random.Random) -> Message:
    order, product, city = rng.randrange(100, 10000), pick(rng, PRODUCTS), pick(rng, CITIES)
    text = rng.choice(
        [
            f"My {product} from order {order} has not arrived in {city}.",
            f"Where is order {order}? I am waiting for my {product} in {city}.",
            f"The delivery of my {product} to {city} is late, order {order}.",
        ]
    )
    sql = f"SELECT status FROM orders WHERE id = {order};"
    facts: dict[str, str | int] = {
        "intent": "late_delivery",
        "order": order,
        "product": product,
        "city": city,
    }
    return Message(text, sql, facts, "shipping", "normal")


def damaged_product(rng: random.Random) -> Message:
    order, product = rng.randrange(100, 10000), pick(rng, PRODUCTS)
    fault = rng.choice(["arrived broken", "is damaged", "does not work", "came with a crack"])
    text = rng.choice(
        [
            f"The {product} from order {order} {fault}.",
            f"I want to return order {order}, the {product} {fault}.",
        ]
    )
    sql = f"SELECT * FROM orders WHERE id = {order} AND product = '{product}';"
    facts: dict[str, str | int] = {"intent": "return", "order": order, "product": product}
    return Message(text, sql, facts, "returns", "normal")


def login_problem(rng: random.Random) -> Message:
    customer = pick_customer(rng)
    problem = rng.choice(["I cannot log in", "I forgot my password", "my account is locked"])
    text = rng.choice([f"This is {customer}, {problem}.", f"Hi, I am {customer} and {problem}."])
    sql = f"SELECT * FROM customers WHERE name = '{customer}';"
    return Message(text, sql, {"intent": "login", "customer": customer}, "accounts", "normal")


def make_example(rng: random.Random) -> dict[str, str]:
    """Return a prompt with its answer for each task."""
    # Order searches have the most variants, so they get the largest share.
    kinds = [order_search] * 3
    kinds += [product_search, wrong_charge, late_delivery, damaged_product, login_problem]
    message = rng.choice(kinds)(rng)
    prompt, priority = message.text, message.priority
    if prompt.endswith((".", "?")) and rng.random() < 0.4:
        priority, remarks = rng.choice([("high", URGENT_REMARKS), ("low", RELAXED_REMARKS)])
        prompt += f" {rng.choice(remarks)}"
    return {
        "prompt": prompt,
        "sql": message.sql,
        "json": json.dumps(message.facts),
        "route": f"team={message.team} priority={priority}",
    }


def main() -> None:
    rng = random.Random(SEED)
    # Keyed by prompt so that no held-out prompt also occurs in the training split.
    examples: dict[str, dict[str, str]] = {}
    while len(examples) < TRAIN_SIZE + HELD_OUT_SIZE:
        example = make_example(rng)
        examples[example["prompt"]] = example

    DATA_DIR.mkdir(exist_ok=True)
    for task in TASKS:
        with (DATA_DIR / f"{task}.jsonl").open("w", encoding="utf-8") as file:
            for index, (prompt, answers) in enumerate(examples.items()):
                split = "train" if index < TRAIN_SIZE else "held_out"
                row = {"split": split, "prompt": prompt, "answer": answers[task]}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
