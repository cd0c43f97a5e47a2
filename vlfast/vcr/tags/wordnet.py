"""WordNet 3.0's nouns, and Wu-Palmer similarity as NLTK computes it.

NLTK's reader takes seconds to start and searches the hierarchy anew for each pair. This parses a
sense when it is first met, and keeps its ancestors.
"""

from dataclasses import dataclass

from vlfast.errors import InputError
from vlfast.vcr.tags import nltk_data

ENDINGS = (
    *(("s", ""), ("ses", "s"), ("ves", "f"), ("xes", "x"), ("zes", "z")),
    *(("ches", "ch"), ("shes", "sh"), ("men", "man"), ("ies", "y")),
)
HYPERNYMS = (b"@", b"@i")


@dataclass(eq=False, slots=True)
class Sense:
    offset: int  # of its line in data.noun
    lemma: str  # its first
    least_depth: int  # links from the root
    depth: int  # 1 + the most links from the root
    links: dict["Sense", int]  # the fewest up to each ancestor, itself included

    def distance(self, ancestor: "Sense") -> int:
        """The shortest path to an ancestor, which may go up past it and come down again."""
        return min([self.links[above] + links for above, links in ancestor.links.items()])


class Nouns:
    def __init__(self) -> None:
        folder = nltk_data.require(nltk_data.WORDNET)

        def read(name: str) -> bytes:
            with folder.join(name).open() as file:
                return file.read()

        self._data = read("data.noun")
        if b"WordNet 3.0 " not in self._data[:2000]:
            raise InputError(
                f"{folder} is not WordNet 3.0, which the published tags need. Replace it with "
                "`python -m nltk.downloader --force wordnet`."
            )
        entries = (line.split(" ", 1) for line in read("index.noun").decode().splitlines())
        self._index = {lemma: rest for lemma, rest in entries if lemma}  # the licence is indented
        exceptions = (line.split() for line in read("noun.exc").decode().splitlines())
        self._bases = {word: bases for word, *bases in exceptions}
        self.senses: dict[int, Sense] = {}  # those met so far

    def forms(self, word: str) -> list[str]:
        """The word and its possible singulars, as far as they are nouns."""
        bases = self._bases.get(word) or [
            word.removesuffix(ending) + base for ending, base in ENDINGS if word.endswith(ending)
        ]
        return [form for form in (word, *bases) if form in self._index]

    def first_sense(self, form: str) -> Sense:
        return self._sense(self._offsets(form)[0])

    def similarity(self, word: Sense, label: Sense) -> float:
        """Not symmetric, and below 1 for some senses against themselves."""
        common = word.links.keys() & label.links.keys()
        deepest = max(sense.least_depth for sense in common)
        kept = [sense for sense in common if sense.least_depth == deepest]
        subsumer = word if word in kept else min(kept, key=self._name)
        return wu_palmer(subsumer, word.distance(subsumer) + label.distance(subsumer))

    def _offsets(self, form: str) -> list[int]:
        fields = self._index[form].split()  # part of speech, sense count, ..., the senses
        return [int(offset) for offset in fields[-int(fields[1]) :]]

    def _name(self, sense: Sense) -> str:
        return f"{sense.lemma}.n.{self._offsets(sense.lemma).index(sense.offset) + 1:02d}"

    def _sense(self, offset: int) -> Sense:
        if offset not in self.senses:
            # offset, file, type, lemma count in hex, (lemma, id)..., pointer count,
            # (symbol, offset, type, lemmas)..., | gloss
            fields = self._data[offset : self._data.index(b"|", offset)].split()
            pointers = fields[5 + 2 * int(fields[3], 16) :]
            parents = [
                self._sense(int(target))
                for symbol, target in zip(pointers[::4], pointers[1::4], strict=True)
                if symbol in HYPERNYMS
            ]
            links: dict[Sense, int] = {}
            for parent in parents:
                for ancestor, count in parent.links.items():
                    if ancestor not in links or count < links[ancestor]:
                        links[ancestor] = count + 1
            least = min([parent.least_depth + 1 for parent in parents], default=0)
            depth = max([parent.depth for parent in parents], default=0) + 1
            sense = Sense(offset, fields[4].decode().lower(), least, depth, links)
            links[sense] = 0
            self.senses[offset] = sense
        return self.senses[offset]


def wu_palmer(subsumer: Sense, distance: int) -> float:
    return 2 * subsumer.depth / (2 * subsumer.depth + distance)
