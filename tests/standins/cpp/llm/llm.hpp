// A stand-in for MNN's Llm, with its bookkeeping and a toy model. Each K and V depends on the token, its
// position and the cache before it, and the logits on the whole cache, so any misplaced value shows.
#pragma once
#include <MNN/Interpreter.hpp>
#include <cmath>
#include <map>
#include <memory>
#include <ostream>

namespace MNN {
namespace Express {
struct Variable {
    struct Info {
        std::vector<int> dim;
        size_t size;
    } info;
    std::vector<float> values;
    const Info* getInfo() const { return &info; }
    template <typename T>
    const T* readMap() const {
        return values.data();
    }
};
using VARP = std::shared_ptr<Variable>;
}  // namespace Express

namespace Transformer {
using ChatMessages = std::vector<std::pair<std::string, std::string>>;
enum class LlmStatus { NOT_LOADED, RUNNING, NORMAL_FINISHED, MAX_TOKENS_FINISHED, INTERNAL_ERROR };
struct LlmContext {
    int all_seq_len = 0;
    std::vector<int> history_tokens, output_tokens;
    LlmStatus status = LlmStatus::RUNNING;
};

class Llm {
public:
    enum { kTensors = 4, kHeads = 2, kSize = 3, kWidth = kHeads * kSize, kVocabulary = 16, kStop = 0 };
    // A pack has a chunk and a history. `fault` may change its K and V before they are given out.
    int chunk = 0, history = 0, computed = 0;
    std::function<void(std::vector<float>&)> fault;
    std::map<std::string, std::string> config;
    std::vector<Express::VARP> outputs;

    std::string dump_config() {
        std::string json = R"({"mllm": {"backend_type": "opencl"}, "template": "\"chunk\": 1, {[\\")";
        for (const auto& entry : config) json += ",\n \"" + entry.first + "\": " + entry.second;
        return json + "}";
    }
    void set_config(const std::string& json) {
        for (const char* key : {"hidden_states", "reuse_kv", "enable_debug"}) {
            if (json.find(key) != std::string::npos) config[key] = "true";
        }
    }
    bool reuse_kv() { return config.count("reuse_kv"); }
    const LlmContext* getContext() const { return &context_; }
    std::vector<Express::VARP> getOutputs() const { return outputs; }
    int getOutputIndex(const std::string& name) const { return config.count(name) ? 1 : -1; }
    std::string apply_chat_template(const ChatMessages& messages) { return messages[0].second; }
    std::vector<int> tokenizer_encode(const std::string& text) { return {text.begin(), text.end()}; }
    void setDebugCallback(TensorCallBackWithInfo before, TensorCallBackWithInfo after) {
        before_ = before, after_ = after;
    }
    void reset() {
        context_.history_tokens.clear();
        context_.all_seq_len = 0;
    }
    void generate_init(std::ostream* = nullptr, const char* = nullptr) {
        if (!reuse_kv()) reset();
        context_.output_tokens.clear();
        context_.status = LlmStatus::RUNNING;
    }
    void eraseHistory(size_t begin, size_t) {
        context_.history_tokens.resize(context_.history_tokens.size() - (context_.all_seq_len - begin));
        context_.all_seq_len = begin;
    }
    void generate(const std::vector<int>& tokens, int) {
        context_.history_tokens.insert(context_.history_tokens.end(), tokens.begin(), tokens.end());
        forward(tokens);
        const size_t own_chunk = config.count("chunk") ? std::stoi(config["chunk"]) : 0;
        if (own_chunk && tokens.size() > own_chunk) context_.status = LlmStatus::MAX_TOKENS_FINISHED;
    }
    // As in MNN, a stop token is listed but never read.
    void generate(int limit) {
        context_.status = LlmStatus::MAX_TOKENS_FINISHED;
        for (int count = 0; count < limit && context_.status != LlmStatus::NORMAL_FINISHED; ++count) {
            const int token = int(std::fabs(outputs[0]->values[0]) * 997) % kVocabulary;
            context_.history_tokens.push_back(token);
            context_.output_tokens.push_back(token);
            if (token == kStop)
                context_.status = LlmStatus::NORMAL_FINISHED;
            else
                forward({token});
        }
    }

private:
    bool runs(const char* kind, const std::vector<Tensor*>& inputs) {
        const OperatorInfo op = {kind};
        return !before_ || !config.count("enable_debug") || before_(inputs, &op);
    }

    void forward(const std::vector<int>& tokens) {
        const int rows = tokens.size(), start = context_.all_seq_len;
        if (chunk && (rows > chunk || start + rows > history)) {
            context_.status = LlmStatus::INTERNAL_ERROR;
            return;
        }
        const bool computes = runs("Convolution", {});
        computed += computes * rows;
        for (int tensor = 0; tensor < kTensors; tensor += 2) {
            Tensor query({1, rows, 4, kSize}), key({1, rows, kHeads, kSize}), value = key;
            const std::vector<Tensor*> inputs = {&query, &key, &value};
            for (int side = 0; side < 2; ++side) {
                std::vector<float>&cache = cache_[tensor + side], &fresh = inputs[1 + side]->values;
                cache.resize(start * kWidth);
                for (int i = 0; computes && i < rows * kWidth; ++i) {
                    const float before = i >= kWidth ? fresh[i - kWidth]
                                         : start     ? cache[(start - 1) * kWidth + i]
                                                     : 0;
                    fresh[i] =
                        std::sin(before + tokens[i / kWidth] + 0.37f * (start * kWidth + i) + tensor + side);
                }
            }
            if (!runs("Attention", inputs)) continue;
            for (int side = 0; side < 2; ++side) {
                const std::vector<float>& fresh = inputs[1 + side]->values;
                cache_[tensor + side].insert(cache_[tensor + side].end(), fresh.begin(), fresh.end());
            }
            if (after_) after_({}, nullptr);
        }
        context_.all_seq_len += rows;
        outputs = {variable({1, 1, kVocabulary}), variable({kTensors, kHeads, chunk, kSize})};
        for (int tensor = 0; tensor < kTensors; ++tensor) {
            const std::vector<float>& cache = cache_[tensor];
            for (size_t i = 0; computes && i < cache.size(); ++i)
                outputs[0]->values[i % kVocabulary] += cache[i];
            for (int i = 0; chunk && i < rows * kWidth; ++i) {
                const int place =
                    ((tensor * kHeads + i / kSize % kHeads) * chunk + i / kWidth) * kSize + i % kSize;
                outputs[1]->values[place] = cache[start * kWidth + i];
            }
        }
        if (fault) fault(outputs[1]->values);
    }

    static Express::VARP variable(std::vector<int> dim) {
        size_t size = 1;
        for (int length : dim) size *= length;
        return Express::VARP(new Express::Variable{{dim, size}, std::vector<float>(size, 5)});
    }

    LlmContext context_;
    std::vector<float> cache_[kTensors];
    TensorCallBackWithInfo before_, after_;
};
}  // namespace Transformer
}  // namespace MNN
