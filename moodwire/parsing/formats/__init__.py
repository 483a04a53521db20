"""The supported JSON formats. FORMATS maps each format's name to the schemas of its messages."""

from moodwire.parsing.formats import envelopes, jetstream, mastodon, reddit, reviews, twitter
from moodwire.parsing.message_schema import MessageSchema, PlainMessage

FORMATS: dict[str, tuple[type[MessageSchema], ...]] = {
    "plain": (PlainMessage,),
    "amazon": (reviews.AmazonReview2014, reviews.AmazonReview2018, reviews.AmazonReview2023),
    "baby": (reviews.BabyProductReview,),
    "cloudevents": (envelopes.CloudEvent, envelopes.Base64CloudEvent),
    "connect": (envelopes.ConnectEnvelope,),
    "debezium": (envelopes.DebeziumChange, envelopes.DebeziumRowlessChange, envelopes.ConnectEnvelope),
    "jetstream": (jetstream.JetstreamEvent, jetstream.JetstreamFrame),
    "mastodon": (mastodon.MastodonStatus, mastodon.MastodonStreamEvent, mastodon.MastodonGenericEvent),
    "reddit": (reddit.RedditComment, reddit.RedditSubmission, reddit.RedditLink, reddit.RedditThing),
    "twitter": (twitter.TwitterStatus, twitter.TwitterArchivedStatus, *twitter.TWITTER_NOTICE_SCHEMAS),
    "x": (twitter.XResponse, twitter.XErrors, twitter.XEmptyPage, *twitter.X_FLATTENED_POST_SCHEMAS),
    "yelp": (reviews.YelpReview,),
}
