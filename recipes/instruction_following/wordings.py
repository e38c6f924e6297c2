"""The ways to ask for each kind of constraint: one to a line, with the arguments as {0} and {1}.

The last line of each kind is never trained on. The others vary, so that a model learns the meaning and not the words.
"""

WORDINGS = {
    "WithoutWords": """
        Do not use the words "{0}" or "{1}".
        Avoid the words {0} and {1} in your answer.
        The words '{0}' and '{1}' must not appear.
        Never say "{0}" or "{1}".
        Two words are banned: "{0}" and "{1}".
        Answer without using {0} or {1}.
        Exclude the words "{0}" and "{1}" from your response.
        You may not write the word {0}, nor the word {1}.
        Leave out these words: {0}, {1}.
    """,
    "MostWords": """
        Use fewer than {0} words.
        Keep your answer under {0} words.
        Your reply must be shorter than {0} words.
        Be brief: less than {0} words, please.
        Answer in less than {0} words.
        Keep it short. The limit is {0} words.
        The response should contain fewer than {0} words.
        I only have room for a short answer, of under {0} words.
        Stay below {0} words in total.
    """,
    "FewestWords": """
        Use at least {0} words.
        Write {0} words or more.
        Your reply must be at least {0} words long.
        Give a long answer, of {0}+ words.
        Answer in a minimum of {0} words.
        Go into detail. The minimum is {0} words.
        The response should contain no fewer than {0} words.
        I need a full answer, with {0} words at the very least.
        Do not go below {0} words in total.
    """,
    "Sentences": """
        Answer in exactly {0} sentences.
        Write {0} sentences, no more and no less.
        Your reply must have exactly {0} sentences.
        Use just {0} sentences.
        The response should contain {0} sentences.
        I want {0} sentences in all.
        Limit yourself to {0} sentences, and use all of them.
        Please give me an answer of {0} sentences.
        Make it precisely {0} sentences long.
    """,
    "Keywords": """
        Include the words "{0}" and "{1}".
        Your answer must contain the keywords {0} and {1}.
        Make sure to mention '{0}' and '{1}'.
        Use both of these words: {0}, {1}.
        Work the words {0} and {1} into your response.
        Required keywords: "{0}", "{1}".
        Please say '{0}' and '{1}' at some point.
        The text should include {0} as well as {1}.
        The words "{0}" and "{1}" have to appear somewhere.
    """,
    "RepeatedWord": """
        Use the word "{1}" at least {0} times.
        The word {1} should appear {0} or more times.
        Mention '{1}' at least {0} times in your answer.
        Say the word "{1}" no fewer than {0} times.
        Include "{1}" {0} times or more.
        The keyword "{1}" must occur at least {0} times.
        Repeat the word {1} a minimum of {0} times.
        Please write '{1}' in at least {0} places.
        I want to see "{1}" at least {0} times.
    """,
    "Placeholders": """
        Include at least {0} placeholders in square brackets, such as [name].
        Leave {0} or more blanks for me to fill in, written like [date].
        Your answer must have at least {0} placeholders, each in square brackets.
        Make it a template with at least {0} placeholders like [place].
        Use square brackets for {0} or more details that I will add later, such as [phone number].
        The response should contain a minimum of {0} placeholders, like [company].
        I need at least {0} fields to fill in, each in brackets.
        Add placeholders such as [website], at least {0} of them.
        Put in {0} bracketed placeholders or more, for example [city].
    """,
    "Highlights": """
        Highlight at least {0} parts of your answer with asterisks, like *this*.
        Put {0} or more key words in markdown italics, such as *key word*.
        Emphasize at least {0} phrases in markdown, for example *important phrase*.
        Use *asterisks* to highlight at least {0} sections of the text.
        Italicize {0} or more words with markdown.
        The response should contain at least {0} highlighted parts, written *like this*.
        Wrap at least {0} important terms in asterisks.
        Please make {0} or more words *stand out* in this way.
        Mark no fewer than {0} words with a star on each side, as in *word*.
    """,
    "CapitalWords": """
        Write at least {0} words in all capital letters.
        Stress {0} or more words by putting them in ALL CAPS.
        At least {0} of your words should be fully capitalized.
        Use some words in capitals, at least {0} of them.
        Include {0} or more words that are written entirely in capitals.
        The response should contain at least {0} ALL-CAPS words.
        For emphasis, put a few words in uppercase, a minimum of {0}.
        Please make {0} or more single words STAND OUT in capitals.
        Shout no fewer than {0} of the words, in upper case.
    """,
    "Bullets": """
        Answer with exactly {0} bullet points, each starting with "* ".
        Give exactly {0} bullet points in markdown.
        Format your reply as a list of {0} bullets, like: * A point
        Your answer must consist of exactly {0} markdown bullet points.
        Use a bulleted list with {0} items.
        The response should contain {0} bullet points, like "* This one".
        I want {0} bullets, each on its own line.
        Please sum it up in exactly {0} bullet points.
        Present it as {0} bullet points, and no more.
    """,
    "NumberedList": """
        Answer with a numbered list of exactly {0} items.
        Give exactly {0} numbered points.
        Format your reply as a list numbered from 1 to {0}.
        Your answer must be {0} numbered steps.
        Use a numbered list with {0} entries.
        The response should contain {0} numbered lines, like "1. This one".
        I want {0} points, each with its number in front.
        Please list exactly {0} things, and number them.
        Present it as {0} items with numbers, and no more.
    """,
    "Paragraphs": """
        Write exactly {0} paragraphs, separated by {1}.
        Your answer must have {0} paragraphs, with the divider {1} between them.
        Split your reply into exactly {0} parts, and put a line with {1} between each two.
        Use {0} paragraphs. Separate them with {1}
        The response should contain {0} paragraphs, set apart by {1}
        Break the text into {0} paragraphs with the markdown divider {1}
        There must be exactly {0} paragraphs. Put {1} between one and the next.
        Please give me {0} short paragraphs, with {1} as the separator.
        I need {0} paragraphs, divided by {1} lines.
    """,
    "Sections": """
        Organize your answer in {0} sections, and begin each with "{1} X", where X is its number.
        Write {0} sections, headed {1} 1, {1} 2 and so on.
        I would like {0} sections, each under the label {1} and its number.
        Divide it into {0} parts, each labelled "{1} X".
        The response should contain {0} sections, marked "{1} 1", "{1} 2" and so forth.
        I want {0} sections. Each one starts with {1} X.
        Put the heading "{1} X" above each of {0} parts.
        Please split it into {0} sections, called {1} 1 to {1} {0}.
        Use {0} numbered headings, of the form "{1} 1".
    """,
    "TwoAnswers": """
        Give two different answers, separated by {0}.
        Write two versions, with {0} between them.
        I want exactly two responses. Put {0} on a line between the two.
        Provide two alternatives, and separate them with these symbols: {0}
        The response should contain two separate answers, set apart by {0}
        Offer 2 options, and use {0} as the separator.
        Please give me a first answer, then {0} and then a second one.
        Come up with two distinct replies. Between them goes {0}
        Answer twice, in different ways, divided by {0}.
    """,
    "Title": """
        Give your answer a title in double angle brackets, like <<my title>>.
        Include a title, wrapped in << and >>.
        Your reply needs a title that looks like <<a good day>>.
        Put a heading between << and >> at the top.
        The response should contain a title, such as <<the long road>>.
        Start with a headline in double angle brackets.
        Please name your text, in the form <<name of the text>>.
        It must have a <<title>>, marked in just that way.
        Add a title that is written as <<title>>.
    """,
    "Opening": """
        Begin your answer with "{0}"
        Start with the exact words: {0}
        The first words of your reply must be '{0}'
        Open your response with "{0}"
        The response should start with "{0}"
        Lead with this phrase: {0}
        Please put '{0}' at the very beginning.
        Your first sentence has to be "{0}"
        Say "{0}" before anything else.
    """,
    "RepeatedRequest": """
        Quote all that I wrote above, word for word, and answer below it.
        Before you answer, repeat my request exactly, without this sentence.
        Start by copying the whole request without any change. Then give your answer.
        Repeat the text above at the very beginning of your reply, and say nothing before it.
        The response should begin with my request, unchanged, and go on to the answer.
        Restate the request in my exact words first. After that, reply to it.
        Please copy the question before you answer it.
        Write out the prompt above once more, exactly as it is, followed by your response.
        Echo what I asked, verbatim, and only then respond.
    """,
    "Postscript": """
        Add a postscript that starts with {0}
        End with a postscript, beginning with "{0}"
        After your answer, add a note that opens with {0}
        Your reply must include a postscript marked {0}
        The response should finish with a postscript, introduced by {0}
        Append a short remark that begins "{0}"
        Please write a postscript ({0}) below the main text.
        At the end, add one more thought, starting with {0}
        Put a {0} line at the bottom.
    """,
    "Ending": """
        End your answer with "{0}"
        Let these be your closing words: {0}
        The last words of your reply must be '{0}' Nothing may follow them.
        Close your response with the sentence "{0}" and add nothing after it.
        The response should end with "{0}"
        Conclude with these words: {0}
        Please put '{0}' at the very end.
        Your final sentence has to be "{0}"
        Sign off by saying "{0}" and stop there.
    """,
    "Json": """
        Answer in JSON.
        Turn your whole answer into JSON.
        Reply with one valid JSON object, and nothing else.
        Your entire response must be JSON. You may use a markdown code block.
        Output format: JSON.
        The response should be a JSON object.
        Please return the answer as valid JSON, with no other text.
        I need it in JSON form.
        A program will parse your reply as JSON, so write only that.
    """,
    "NoCommas": """
        Do not use any commas.
        Avoid commas in your answer.
        Your reply must not contain a single comma.
        No commas are allowed.
        The response should have no commas in it.
        Never use a comma.
        Please leave out every comma.
        Commas are forbidden.
        Write it all without commas.
    """,
    "Lowercase": """
        Write in lowercase letters only.
        Do not use any capital letters.
        From start to finish, your answer has to be in lowercase.
        Use only lower case. No capitals are allowed.
        The response should be all lowercase.
        Capital letters are forbidden.
        Please type everything in lower case.
        Never capitalize anything: use small letters throughout.
        Keep every letter small, with no upper case at all.
    """,
    "Uppercase": """
        Write in capital letters only.
        Answer in ALL CAPS.
        From start to finish, your answer has to be in capital letters.
        Use only upper case. No lowercase letters are allowed.
        The response should be all uppercase.
        Lowercase letters are forbidden.
        Please type everything in CAPITALS.
        Capitalize everything: use big letters throughout.
        Make every letter of the reply a capital.
    """,
    "Quoted": """
        Put your whole answer in double quotation marks.
        I want the reply between a pair of double quotes.
        Your response must begin and end with a double quotation mark.
        Surround all that you write with double quotes.
        The response should be inside double quotation marks.
        Open and close your answer with a double quote.
        Please put quotes around the whole thing.
        Give the entire answer as one quotation, "like this".
        Enclose the full text in quotation marks.
    """,
    "LastIsQuestion": "Make your last sentence a question.",
    "Tagged": "Put your whole answer between the tags <reply> and </reply>.",
    "NoFullStops": "Do not use any periods.",
    "OneLine": "Write it all on a single line, without any line break.",
}
