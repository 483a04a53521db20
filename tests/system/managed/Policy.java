import java.util.Map;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topics as managed clusters do. A word in the topic's name chooses how. */
public class Policy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        String topic = request.topic();
        Map<String, String> configs = request.configs();
        if (topic.startsWith("__")) return;
        if (configs.containsKey("segment.bytes")) throw new PolicyViolationException("segment.bytes cannot be set");
        if (topic.contains("one-week") && configs.containsKey("retention.ms"))
            throw new PolicyViolationException("retention.ms may be 7 days at most");
        if (topic.contains("no-settings") && !configs.isEmpty() && !topic.endsWith(".bookmarks"))
            throw new InvalidConfigurationException("this plan takes no topic settings");
        if (topic.contains("over-quota")) throw new PolicyViolationException("the plan's 10 topics are used up");
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
