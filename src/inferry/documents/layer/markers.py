"""The printed signs by which a line shows what it is."""

import re

BULLETS = "•◦▪▫■●○‣⁃∙·➢➤►▶❖◆♦✓⋆∗*–—−\ufffd-"
# What begins an item of a list.
MARKER = re.compile(
    rf"(?:(?P<bullet>[{BULLETS}])"
    r"|(?P<number>\d{1,3})(?P<sign>[.)])"
    r"|\((?:\d{1,3}|[a-zA-Z]|[ivx]{1,5})\)|(?:[a-z]|[ivx]{1,5})[.)]|[A-Z]\)) "
)
REFERENCE = re.compile(r"\[\d{1,3}\] ")  # What begins an entry of a bibliography.
TICKS = {"☒": True, "☑": True, "☐": False}
LEADER = re.compile(r"(?:[.·…] ?){5}|(?: \.){2} \d+$")  # The dots of a table of contents.
SECTION_NUMBER = re.compile(r"(?:\d{1,2}|[A-Z](?=\.\d))((?:\.\d{1,2})*)\.? ")
OUTLINE_NUMBER = re.compile(r"(?:[IVX]{1,5}|[A-Z]|\d{1,2}(?:\.\d{1,2})*)\. ")
CAPTION = re.compile(
    r"(?:fig(?:ure|ura|\.)|tab(?:le|elle|la|leau|\.)|abb(?:ildung|\.)|listing|chart) ?"
    r"[\dIVXA-Z]{1,4}(?:[.-]\d+)*(?:[.:](?!\d)| [-–—] |$)",
    re.I,
)
FOOTNOTE = re.compile(r"\$\^|[*∗†‡¹²³]|\d{1,3}[.)]? ")
SENTENCE_END = tuple(".!?:;。！？")
