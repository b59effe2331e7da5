"""Short, varied openings, from which a model writes its own calibration text."""

PROSE = [
    "The history of the city begins in",
    "In 1923, the government announced that",
    "The river rises in the mountains of",
    "She was born in a small town near",
    "The species was first described by",
    "The second album by the band was released in",
    "During the war, the regiment was sent to",
    "The film tells the story of",
    "The team finished the season with",
    "The church was built in the twelfth century and",
    "After the storm made landfall,",
    "Critics praised the novel for",
    "The company was founded in 1987 by",
    "According to a report published on Monday,",
    "Police said the driver",
    "The minister told reporters that",
    "Shares fell sharply after",
    "Photosynthesis is the process by which",
    "Patients with this condition usually",
    "Astronomers have found that",
    "In this paper, we show that",
    "The court held that the defendant",
    "Philosophers have long argued about",
    "It was nearly midnight when",
    '"I never said that," he',
    "Once upon a time there was",
    "Dear Ms. Okafor,\n\nThank you for",
    "I bought this last month and",
    "lol ok so yesterday my roommate",
    "Ingredients:\n- 2 cups",
    "How to repair a leaking tap\n\nStep 1:",
    "Q: Why does the engine stall?\nA:",
    "The game lets players",
    "The king died without an heir, and",
    "The ship was launched on",
    "His best-known works include",
    "The road runs north from",
    "In the final episode of the series,",
    "The population of the island",
    "The election was held on",
]

CODE = [
    "import os\nimport sys\n\n\ndef",
    'class Parser:\n    """',
    "def merge(left, right):\n    result = []\n",
    "#include <stdio.h>\n\nstatic int",
    "export async function",
    "public class OrderService {\n    private",
    "use std::collections::HashMap;\n\nfn",
    "SELECT c.name, COUNT(*)",
    "#!/bin/bash\nset -e\n",
    '{\n  "name":',
    '<!DOCTYPE html>\n<html lang="en">',
    "## Installation\n\n```",
]

MATHEMATICS = [
    "Theorem. Let $f$ be a continuous function",
    "Problem: A train travels 240 km in",
    "To solve $3x^2 - 5x + 2 = 0$, we",
    "| Year | Revenue | Growth |\n|",
]

LANGUAGES = [
    "La ville est connue pour",
    "Die Geschichte des Landes beginnt",
    "El gobierno anunció ayer que",
    "Ученые обнаружили, что",
    "近年来，随着科技的发展，",
    "今日は朝から雨が",
    "Ontem à noite, a equipe",
    "يعتبر هذا الكتاب من",
]

DOCUMENTS = PROSE + CODE + MATHEMATICS + LANGUAGES

QUESTIONS = [
    "Explain how vaccines work.",
    "Write a Python function that finds duplicate files in a folder.",
    "What caused the fall of the Roman Empire?",
    "Plan a three-day trip to Lisbon.",
    "A shirt costs $24 after a 20% discount. What was its price? Show your steps.",
    "Write a short story about a lighthouse keeper.",
    "Draft a polite email asking for a deadline extension.",
    "Why does my JavaScript promise return undefined?",
    "Compare renting with buying a home.",
    "Hi! I had a rough day. Any advice?",
    "Traduis en anglais : « Il fera beau demain. »",
    "请介绍一下长城的历史。",
    "Give me a JSON object that describes a book.",
    "Who was Marie Curie?",
    "Write a poem about autumn.",
    "What can I cook with eggs, rice and spinach?",
]

ABOUT_IMAGES = [
    "Describe this image in detail.",
    "What do you see here?",
    "Describe this.",
    "What does the text say, if there is any?",
    "Write a caption for this picture, and explain it.",
    "What is the main subject, and what is around it?",
]
