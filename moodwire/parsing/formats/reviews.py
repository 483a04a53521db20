"""Review data sets: Amazon (2014, 2018 and 2023), baby products and Yelp."""

from typing import Any, override

from msgspec import field

from moodwire.parsing.markup import Markup
from moodwire.parsing.message_schema import ExtractionResult, MessageSchema
from moodwire.parsing.sources import FieldSources

# Amazon replaces an empty title with the rating.
_RATING_TITLES = ("One Star", "Two Stars", "Three Stars", "Four Stars", "Five Stars")


class AmazonReview(MessageSchema, kw_only=True):
    """The fields that all editions of the Amazon data set share."""

    asin: Any
    title: Any = None
    timestamp: Any = None

    sources = (FieldSources(title=("title",), created_at=("timestamp", "created_at"), markup=Markup.REVIEW),)

    @override
    def remove_rating_text(self) -> None:
        if self.title in _RATING_TITLES:
            self.title = None


class AmazonReview2023(AmazonReview, kw_only=True):
    """A review in the 2023 edition."""

    text: Any


class AmazonReview2014(AmazonReview, kw_only=True):
    """A review in the 2014 edition."""

    text: Any = field(name="reviewText")
    title: Any = field(name="summary", default=None)
    timestamp: Any = field(name="unixReviewTime", default=None)
    rating: Any = field(name="overall", default=None)


class AmazonReview2018(AmazonReview2014, kw_only=True):
    """A review in the 2018 edition, which omits the key of an empty text."""

    text: Any = field(name="reviewText", default=None)
    timestamp: Any = field(name="unixReviewTime")
    rating: Any = field(name="overall")


class BabyProductReview(MessageSchema, kw_only=True):
    """A row of the baby-product reviews. `name` is the product name, so it is not scored."""

    requires_explicit_format = True
    review: Any
    name: Any

    sources = (FieldSources(text=("review",)),)


class YelpReview(MessageSchema, kw_only=True):
    """A review in the Yelp Open Dataset."""

    requires_explicit_format = True
    review_id: Any
    text: Any
    date: Any = None
    stars: Any = None

    sources = (FieldSources(id=(("id", "review_id"),), created_at=("date", "created_at")),)

    @override
    def extract_post(self) -> ExtractionResult:
        self.rating = self.stars or self.rating
        return super().extract_post()
