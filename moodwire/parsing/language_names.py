"""The names of widely written languages, which some exports write instead of a tag."""

import re

# Each tag with its English name, its native name, and the other names that stores and review sites use.
_NAMES_BY_TAG = """
af:afrikaans am:amharic ar:arabic,العربية az:azerbaijani be:belarusian bg:bulgarian,български bn:bengali,bangla
bs:bosnian ca:catalan,català cs:czech,čeština cy:welsh da:danish,dansk de:german,deutsch el:greek,ελληνικά en:english
eo:esperanto es:spanish,español,espanol,latam et:estonian eu:basque fa:persian,farsi fi:finnish,suomi
fr:french,français,francais ga:irish gl:galician gu:gujarati ha:hausa he:hebrew,עברית hi:hindi,हिन्दी hr:croatian
hu:hungarian,magyar hy:armenian id:indonesian ig:igbo is:icelandic it:italian,italiano ja:japanese,日本語 ka:georgian
kk:kazakh km:khmer kn:kannada ko:korean,koreana,한국어 lt:lithuanian lv:latvian mk:macedonian ml:malayalam mn:mongolian
mr:marathi ms:malay my:burmese ne:nepali nl:dutch,nederlands no:norwegian,norsk pa:punjabi pl:polish,polski
pt:portuguese,português,portugues pt-BR:brazilian ro:romanian,română ru:russian,русский si:sinhala sk:slovak
sl:slovenian,slovene so:somali sq:albanian sr:serbian sv:swedish,svenska sw:swahili ta:tamil te:telugu th:thai,ไทย
tl:tagalog,filipino tr:turkish,türkçe uk:ukrainian,українська ur:urdu uz:uzbek vi:vietnamese yo:yoruba
zh:chinese,mandarin,中文 zh-Hans:schinese,简体中文 zh-Hant:tchinese,繁體中文 zu:zulu
"""
_TAG_BY_NAME = {
    name.casefold(): tag
    for tag, names in (entry.split(":") for entry in _NAMES_BY_TAG.split())
    for name in names.split(",")
}
_MAX_NAME_LENGTH = 64
_PARENTHESIZED_VARIANT = re.compile(r"\(.*")


def find_language_tag(name: str) -> str | None:
    """Return the tag of the language `name`, or None if it names no known language or several.

    >>> [find_language_tag(name) for name in ("English (US)", "Brazilian Portuguese", "Deutsch", "not english")]
    ['en', 'pt', 'de', None]
    """
    words = _PARENTHESIZED_VARIANT.sub("", name[:_MAX_NAME_LENGTH]).casefold().split()
    if len(words) == 2 and words[0] in ("american", "british", "brazilian", "simplified", "traditional"):
        del words[0]
    return _TAG_BY_NAME.get(" ".join(words))
