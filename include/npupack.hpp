// npupack.hpp: let a pack's NPU read the prompt and MNN's CPU write the reply, and test a pack on the phone.
// It needs C++11 and MNN 3.5.0 or newer, and uses only MNN's public calls. See docs/android.md.
// SPDX-License-Identifier: Apache-2.0
//
//     npupack::Handoff::configure(*npu, *cpu);       // before both load()
//     npupack::Handoff handoff(*npu, *cpu);
//     handoff.self_test(folder + "/qnn/selftest.txt");
//     handoff.read(messages, &std::cout);            // the whole conversation, at every turn
//     cpu->generate(512);
//
// Compiled with -DNPUPACK_MAIN, this file is npupack_demo, the program that `npupack device` runs.

#ifndef NPUPACK_HPP
#define NPUPACK_HPP

#include <MNN/Interpreter.hpp>
#include <MNN/Tensor.hpp>
#include <llm/llm.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <locale>
#include <string>
#include <vector>

namespace npupack {

using MNN::Transformer::Llm;
using MNN::Transformer::LlmStatus;
using Tokens = std::vector<int>;

// What a self-test found. `error` is the logits' relative error, or -1 if the test did not get that far.
struct Verdict {
    bool passed;
    double error;
    std::string problem;
};

// What Handoff::read did. When `ready` is true, the CPU model can reply, even if there was a `problem`:
// it has then read the prompt by itself. `npu_tokens` is the number of tokens that it was spared.
struct Reading {
    bool ready;
    size_t npu_tokens;
    std::string problem;
};

namespace detail {

// The text of a top-level value in the model's config, or "". A list ends at its bracket.
inline std::string setting(Llm& llm, const std::string& key) {
    const std::string json = llm.dump_config();
    int depth = 0;
    for (size_t at = 0; at < json.size(); ++at) {
        depth += (json[at] == '{' || json[at] == '[') - (json[at] == '}' || json[at] == ']');
        if (json[at] != '"') continue;
        const size_t start = ++at;
        while (at < json.size() && json[at] != '"') at += json[at] == '\\' ? 2 : 1;
        const size_t colon = json.find_first_not_of(" \t\r\n", at + 1);
        if (depth != 1 || colon == std::string::npos || json[colon] != ':') continue;
        if (json.compare(start, at - start, key) != 0) continue;
        const size_t first = json.find_first_not_of(" \t\r\n", colon + 1);
        const char* end = json[first] == '"' ? "\"" : json[first] == '[' ? "]" : ",} \t\r\n";
        const size_t from = first + (json[first] == '"' || json[first] == '[');
        return json.substr(from, json.find_first_of(end, from) - from);
    }
    return "";
}

// The largest number in a setting that is a number or a list of them, or 0.
inline size_t largest(Llm& llm, const std::string& key) {
    const std::string text = setting(llm, key);
    long best = 0;
    for (size_t at = 0; at < text.size(); at = std::min(text.find(',', at), text.size()) + 1) {
        best = std::max(best, std::atol(text.c_str() + at));
    }
    return static_cast<size_t>(best);
}

// After a prompt that it cut into chunks, MNN reports a reply of no tokens as finished.
inline bool running(const Llm& llm) {
    const LlmStatus status = llm.getContext()->status;
    return status == LlmStatus::RUNNING || status == LlmStatus::MAX_TOKENS_FINISHED;
}

inline Tokens slice(const Tokens& tokens, size_t from, size_t to) {
    return Tokens(tokens.begin() + from, tokens.begin() + to);
}

inline size_t common_start(const Tokens& a, const Tokens& b) {
    size_t count = 0;
    while (count < a.size() && count < b.size() && a[count] == b[count]) ++count;
    return count;
}

// The distance between two series, as a share of the expected one's length. It is NaN if a value is.
inline double relative_error(const float* found, const float* expected, size_t count) {
    double distance = 0, length = 0;
    for (size_t i = 0; i < count; ++i) {
        distance += (double(found[i]) - expected[i]) * (double(found[i]) - expected[i]);
        length += double(expected[i]) * expected[i];
    }
    return std::sqrt(distance / (length + 1e-30));
}

// Tests the bits, because apps are often compiled with -ffast-math, which makes std::isfinite always true.
inline bool finite(float value) {
    const unsigned char* bytes = reinterpret_cast<const unsigned char*>(&value);
    return (bytes[3] & 0x7F) != 0x7F || !(bytes[2] & 0x80);
}

inline bool within(double error, double tolerance) {
    return finite(static_cast<float>(error)) && error <= tolerance;
}

inline std::string percent(double share) {
    return within(share, 1e6) ? std::to_string(std::lround(100 * share)) + "%" : "NaN or infinity";
}

inline void start_over(Llm& llm) {
    llm.reset();
    llm.generate_init();
}

// Which tokens a model has in its K and V cache. MNN's own list also has stop tokens that were never read.
class Cache {
public:
    explicit Cache(Llm& llm) : llm_(llm) {}

    // Notes that the model has read exactly these tokens.
    void holds(const Tokens& tokens) {
        tokens_ = tokens;
        listed_ = llm_.getContext()->history_tokens;
    }

    // Those tokens and the reply since. It is empty if the app has used the model in any other way.
    Tokens content() const {
        const auto* context = llm_.getContext();
        if (common_start(listed_, context->history_tokens) < listed_.size()) return Tokens();
        Tokens all = tokens_;
        all.insert(all.end(), context->history_tokens.begin() + listed_.size(),
                   context->history_tokens.end());
        const bool stopped = context->status == LlmStatus::NORMAL_FINISHED;
        if (stopped && all.size() > tokens_.size()) all.pop_back();
        const bool failed = context->status == LlmStatus::INTERNAL_ERROR;
        return !failed && all.size() == size_t(context->all_seq_len) ? all : Tokens();
    }

    // Erases all but the first `count` tokens. MNN does that when the model next reads a token.
    void keep(size_t count) {
        if (count == 0) llm_.reset();
        if (count < size_t(llm_.getContext()->all_seq_len)) llm_.eraseHistory(count, 0);
    }

private:
    Llm& llm_;
    Tokens tokens_, listed_;
};

// The K and V of some tokens. Tensor 2j is layer j's K and 2j + 1 its V, each as [tokens, heads, head size].
struct KeysAndValues {
    size_t tensors, rows, heads, size;
    std::vector<float> values;

    const float* at(size_t tensor, size_t row) const { return &values[(tensor * rows + row) * heads * size]; }

    // Takes the first `count` rows of a pack's last chunk, whose others are padding.
    bool take(Llm& npu, size_t count) {
        const std::vector<MNN::Express::VARP> outputs = npu.getOutputs();
        const size_t index = npu.getOutputIndex("hidden_states");
        if (!running(npu) || index >= outputs.size()) return false;
        const std::vector<int> dims = outputs[index]->getInfo()->dim;
        if (dims.size() != 4 || size_t(dims[2]) < count) return false;
        tensors = dims[0], heads = dims[1], rows = count, size = dims[3];
        values.resize(tensors * rows * heads * size);
        const float* source = outputs[index]->readMap<float>();
        for (size_t i = 0; i < tensors * rows * heads; ++i) {
            const size_t tensor = i / (rows * heads), row = i / heads % rows, head = i % heads;
            std::copy_n(source + ((tensor * heads + head) * dims[2] + row) * size, size, &values[i * size]);
        }
        return true;
    }

    bool is_sane() const {
        const auto is_zero = [](float value) { return value == 0; };
        for (size_t tensor = 0; tensor < tensors; ++tensor) {
            if (std::all_of(at(tensor, 0), at(tensor, 0) + rows * heads * size, is_zero)) return false;
        }
        return std::all_of(values.begin(), values.end(), [](float value) { return finite(value); });
    }

    // A graph that fails to run leaves its last outputs in place. True K differs by position, through rotary.
    bool repeats(const KeysAndValues& earlier) const {
        for (size_t tensor = 0; tensor < tensors && !earlier.values.empty(); tensor += 2) {
            if (std::equal(at(tensor, 0), at(tensor, 0) + heads * size, earlier.at(tensor, 0))) return true;
        }
        return false;
    }
};

// Has the CPU model store the tokens' K and V, from row `row` of `kv` on, and skip all its other work.
// Returns false if its Attention ops do not have the shape of `kv`.
inline bool store(Llm& cpu, const Tokens& tokens, const KeysAndValues& kv, size_t row) {
    size_t tensor = 0;
    bool fits = true;
    MNN::Tensor* query = nullptr;
    int query_heads = 0;
    cpu.setDebugCallback(
        [&](const std::vector<MNN::Tensor*>& inputs, const MNN::OperatorInfo* op) -> bool {
            if (op->type() != "Attention") return false;
            for (size_t side = 1; side <= 2; ++side, ++tensor) {
                MNN::Tensor host(inputs[side], inputs[side]->getDimensionType());
                fits = fits && tensor < kv.tensors && size_t(inputs[1]->length(3)) == kv.size &&
                       size_t(host.elementSize()) == tokens.size() * kv.heads * kv.size;
                if (!fits) continue;
                std::copy_n(kv.at(tensor, row), host.elementSize(), host.host<float>());
                inputs[side]->copyFromHostTensor(&host);
            }
            // With no query heads, MNN computes no attention. Up to 3.6.1 it does anyway, on these zeros.
            query = inputs[0];
            MNN::Tensor zeros(query, query->getDimensionType());
            std::fill_n(zeros.host<float>(), zeros.elementSize(), 0.0f);
            query->copyFromHostTensor(&zeros);
            query_heads = query->length(2);
            query->setLength(2, 0);
            return true;
        },
        [&](const std::vector<MNN::Tensor*>&, const MNN::OperatorInfo*) -> bool {
            if (query) query->setLength(2, query_heads);
            query = nullptr;
            return true;
        });
    cpu.generate(tokens, 0);
    cpu.setDebugCallback(nullptr, nullptr);
    return fits && tensor == kv.tensors && running(cpu);
}

// The file qnn/selftest.txt, whose format is in docs/runtime.md.
struct SelfTest {
    Tokens tokens, ids, kv_rows, kv_columns;
    std::vector<float> logits, kv, found_kv;
    double tolerance, kv_tolerance;

    bool load(const std::string& path) {
        std::ifstream file(path.c_str());
        file.imbue(std::locale::classic());
        int version = 0;
        return field(file, "npupack-selftest", version) && version == 1 &&
               field(file, "tolerance", tolerance) && field(file, "kv_tolerance", kv_tolerance) &&
               list(file, "tokens", tokens) && list(file, "ids", ids) && list(file, "logits", logits) &&
               list(file, "kv_rows", kv_rows) && list(file, "kv_columns", kv_columns) &&
               list(file, "kv", kv) && word(file, "end") && tokens.size() > 1 &&
               *std::min_element(tokens.begin(), tokens.end()) >= 0 && ids.size() > 1 &&
               ids.size() == logits.size() && kv_rows.size() == kv_columns.size();
    }

    // Picks its samples from the K and V of a chunk that began at token `first`.
    void sample(const KeysAndValues& chunk, size_t first) {
        found_kv.resize(chunk.tensors * kv_rows.size());
        for (size_t i = 0; i < found_kv.size(); ++i) {
            const size_t row = kv_rows[i % kv_rows.size()] - first, column = kv_columns[i % kv_rows.size()];
            if (row < chunk.rows && column < chunk.heads * chunk.size) {
                found_kv[i] = chunk.at(i / kv_rows.size(), row)[column];
            }
        }
    }

    // One late layer hardly moves the logits, so each layer's K and V are compared too.
    std::string wrong_layer() const {
        if (kv.empty() || kv.size() != found_kv.size()) return "The self-test is for another pack.";
        for (size_t tensor = 0, count = kv_rows.size(); tensor * count < kv.size(); ++tensor) {
            const double error = relative_error(&found_kv[tensor * count], &kv[tensor * count], count);
            if (within(error, kv_tolerance)) continue;
            return std::string("The NPU's ") + "KV"[tensor % 2] + " of layer " + std::to_string(tensor / 2) +
                   " is off by " + percent(error) + ", more than the " + percent(kv_tolerance) + " allowed.";
        }
        return "";
    }

    // Compares the logits of a model that has just read the tokens. Both sides lose their mean first.
    Verdict judge(Llm& llm, const std::string& who) const {
        const std::vector<MNN::Express::VARP> outputs = llm.getOutputs();
        if (!running(llm) || outputs.empty()) return {false, -1, who + " could not read the self-test."};
        const auto* info = outputs[0]->getInfo();
        const size_t width = info->dim.back(), last_row = info->size - width;
        std::vector<float> found;
        for (int id : ids) {
            if (size_t(id) >= width) return {false, -1, who + " has another vocabulary."};
            found.push_back(outputs[0]->readMap<float>()[last_row + id]);
        }
        const double error = relative_error(centred(found).data(), centred(logits).data(), ids.size());
        if (within(error, tolerance)) return {true, error, ""};
        return {false, error,
                who + " gives logits that are off by " + percent(error) + ", more than the " +
                    percent(tolerance) + " allowed."};
    }

private:
    static bool word(std::istream& in, const char* expected) {
        std::string found;
        return in >> found && found == expected;
    }
    template <typename T>
    static bool field(std::istream& in, const char* name, T& value) {
        return word(in, name) && in >> value;
    }
    template <typename T>
    static bool list(std::istream& in, const char* name, std::vector<T>& values) {
        size_t count = 0;
        T value;
        if (!field(in, name, count)) return false;
        while (values.size() < count && in >> value) values.push_back(value);
        return values.size() == count;
    }
    static std::vector<float> centred(std::vector<float> values) {
        double sum = 0;
        for (float value : values) sum += value;
        for (float& value : values) value -= static_cast<float>(sum / values.size());
        return values;
    }
};

inline Verdict unreadable(const std::string& path) {
    return {false, -1, path + " is missing, damaged or from a newer npupack. Install the pack again."};
}

}  // namespace detail

// Runs the self-test of a `dropin` pack that is loaded. It leaves the model with no conversation.
inline Verdict self_test(Llm& llm, const std::string& path) {
    detail::SelfTest test;
    if (!test.load(path)) return detail::unreadable(path);
    llm.set_config("{}");
    detail::start_over(llm);
    // The last piece is a whole chunk, since the pack would leave a short one to the CPU.
    const size_t count = test.tokens.size(), chunk = detail::largest(llm, "chunk");
    const size_t cut = chunk && chunk < count ? count - chunk : 0;
    if (cut) llm.generate(detail::slice(test.tokens, 0, cut), 0);
    llm.generate(detail::slice(test.tokens, cut, count), 0);
    const Verdict verdict = test.judge(llm, "The pack");
    detail::start_over(llm);
    return verdict;
}

// Joins a `handoff` or `standalone` pack to its CPU model. Both must outlive it. Use all three on one thread.
class Handoff {
public:
    // Sets what the hand-off needs. Call it after createLLM and before load.
    static void configure(Llm& npu, Llm& cpu) {
        npu.set_config(R"({"hidden_states": true, "reuse_kv": true})");
        cpu.set_config(R"({"enable_debug": true, "reuse_kv": true})");
    }

    // A `handoff` pack knows its own history, and is used once it has passed its self-test.
    // A `standalone` pack has no self-test, and needs the `history` of its manifest.
    Handoff(Llm& npu, Llm& cpu, size_t history = 2048)
        : npu_(npu),
          cpu_(cpu),
          npu_cache_(npu),
          cpu_cache_(cpu),
          chunk_(detail::largest(npu, "chunk_limits")),
          history_(detail::largest(npu, "npupack_history")) {
        if (history_) problem_ = "The NPU is not used until the pack has passed Handoff::self_test.";
        if (!history_) history_ = history;
    }

    // Leaves the CPU model ready to reply to a whole conversation: follow it with cpu.generate(max_tokens),
    // which writes to `out`. Tokens that the last conversation and its reply began with are not read again.
    Reading read(const Tokens& conversation, std::ostream* out = nullptr, const char* end_with = "\n") {
        if (conversation.empty()) return {false, 0, "The conversation is empty."};
        // The CPU reads at least the last token, since only it gives logits.
        const size_t last = conversation.size() - 1, npu_end = std::min(last, history_);
        const Tokens held = cpu_cache_.content();
        cpu_.generate_init(out, end_with);
        const bool goes_on = cpu_.reuse_kv() && !has_quantized_cache();
        size_t done = goes_on ? std::min(detail::common_start(held, conversation), last) : 0, spared = 0;
        cpu_cache_.keep(done);
        if (problem_.empty()) problem_ = wrong_setting();
        if (problem_.empty() && is_worth_it(conversation, done, npu_end)) {
            problem_ = hand_over(conversation, done, npu_end);
            if (problem_.empty()) {
                spared = npu_end - done;
                done = npu_end;
            } else {
                cpu_.reset();
                cpu_.generate_init(out, end_with);
                done = 0;
            }
        }
        cpu_.generate(detail::slice(conversation, done, conversation.size()), 0);
        if (!detail::running(cpu_)) {
            reset();
            return {false, 0, "The CPU model could not read the prompt. MNN's log says why."};
        }
        cpu_cache_.holds(conversation);
        return {true, spared, problem_};
    }

    // The same for messages, which go through the CPU model's chat template.
    Reading read(const MNN::Transformer::ChatMessages& messages, std::ostream* out = nullptr,
                 const char* end_with = "\n") {
        return read(cpu_.tokenizer_encode(cpu_.apply_chat_template(messages)), out, end_with);
    }

    // Forgets the conversation. The NPU stays off if it has failed.
    void reset() {
        detail::start_over(npu_);
        detail::start_over(cpu_);
        npu_cache_.holds(Tokens());
        cpu_cache_.holds(Tokens());
    }

    // Runs the pack's self-test and forgets the conversation. After a failure, `read` uses only the CPU.
    Verdict self_test(const std::string& path) {
        detail::SelfTest test;
        reset();
        const Verdict verdict = test.load(path) ? run(test) : detail::unreadable(path);
        problem_ = verdict.problem;
        reset();
        return verdict;
    }

private:
    // A CPU is taken to read one token in the time that the NPU takes for this many.
    enum { kRowsPerToken = 8 };

    // MNN takes such a cache's ranges from whatever one call brings, and goes wrong if a prompt comes in
    // pieces.
    bool has_quantized_cache() {
        const bool is_set = !detail::setting(cpu_, "attention_mode").empty();
        return detail::largest(cpu_, is_set ? "attention_mode" : "quant_qkv") % 8 != 0;
    }

    std::string wrong_setting() {
        const std::string backend = detail::setting(cpu_, "backend_type");
        if (npu_.getContext()->status == LlmStatus::NOT_LOADED) {
            return "The pack is not loaded.";
        }
        if (!chunk_ || detail::setting(npu_, "npupack_layout") == "dropin") {
            return "The first model is not a handoff or standalone pack. Open its config_qnn.json.";
        }
        if (!backend.empty() && backend != "cpu") return "The CPU model's backend_type must be cpu.";
        if (has_quantized_cache()) return "The CPU model's attention_mode must be 0 or 8, for a float cache.";
        if (!detail::setting(cpu_, "speculative_type").empty() || detail::largest(cpu_, "chunk_limits")) {
            return "The CPU model must have neither a speculative_type nor chunk_limits.";
        }
        if (npu_.getOutputIndex("hidden_states") < 0 || !npu_.reuse_kv() ||
            detail::setting(cpu_, "enable_debug") != "true") {
            return "Call npupack::Handoff::configure before loading the two models.";
        }
        return "";
    }

    // The NPU runs whole chunks, and must first catch up on what the CPU has read or written without it.
    size_t npu_start(const Tokens& conversation, size_t from) const {
        return std::min(detail::common_start(npu_cache_.content(), conversation), from);
    }
    bool is_worth_it(const Tokens& conversation, size_t from, size_t to) const {
        if (from >= to) return false;
        const size_t chunks = (to - npu_start(conversation, from) + chunk_ - 1) / chunk_;
        return (to - from) * kRowsPerToken >= chunks * chunk_;
    }

    // Has the NPU read up to token `to`, and gives the CPU model the K and V from token `from` on.
    std::string hand_over(const Tokens& conversation, size_t from, size_t to,
                          detail::SelfTest* test = nullptr) {
        const size_t start = npu_start(conversation, from), own_chunk = detail::largest(cpu_, "chunk");
        const size_t piece = own_chunk ? own_chunk : chunk_;
        npu_.generate_init();
        npu_cache_.keep(start);
        detail::KeysAndValues kv = {}, earlier = {};
        for (size_t first = start; first < to; first += chunk_) {
            const size_t end = std::min(first + chunk_, to);
            npu_.generate(detail::slice(conversation, first, end), 0);
            std::swap(kv, earlier);
            if (!kv.take(npu_, end - first)) {
                return "The pack could not read token " + std::to_string(first) +
                       " and on. MNN's log says why.";
            }
            if (!kv.is_sane() || kv.repeats(earlier)) {
                return "The NPU gave no usable K and V. MNN's log says why.";
            }
            if (test) test->sample(kv, first);
            for (size_t row = std::max(first, from); row < end; row += piece) {
                const Tokens tokens = detail::slice(conversation, row, std::min(row + piece, end));
                if (!detail::store(cpu_, tokens, kv, row - first)) {
                    return "The CPU model has other layers than the pack, or was loaded before configure.";
                }
            }
        }
        npu_cache_.holds(detail::slice(conversation, 0, to));
        return "";
    }

    Verdict run(detail::SelfTest& test) {
        const size_t last = test.tokens.size() - 1;
        std::string problem = wrong_setting();
        // In two halves, so that the NPU uses its history however large its chunk is.
        if (problem.empty()) problem = hand_over(test.tokens, 0, last / 2, &test);
        if (problem.empty()) problem = hand_over(test.tokens, last / 2, last, &test);
        if (problem.empty()) problem = test.wrong_layer();
        if (!problem.empty()) return {false, -1, problem};
        cpu_.generate(detail::slice(test.tokens, last, last + 1), 0);
        Verdict verdict = test.judge(cpu_, "The CPU model");
        if (!verdict.passed)
            verdict.problem += " The NPU was right, so check that it is the pack's own CPU model.";
        return verdict;
    }

    Llm &npu_, &cpu_;
    detail::Cache npu_cache_, cpu_cache_;
    size_t chunk_, history_;
    std::string problem_;
};

}  // namespace npupack

#ifdef NPUPACK_MAIN
#include <chrono>
#include <cstdio>
#include <iostream>
#include <memory>

// Runs a pack's self-test, then continues the first line of a file. It prints what MNN's llm_demo prints.
int main(int argc, char** argv) {
    using npupack::Llm;
    if (argc != 5 && argc != 6) {
        std::printf("usage: npupack_demo PACK_CONFIG PROMPT_FILE TOKENS SELF_TEST [CPU_CONFIG]\n");
        return 2;
    }
    const std::unique_ptr<Llm> pack(Llm::createLLM(argv[1])),
        cpu(argc == 6 ? Llm::createLLM(argv[5]) : nullptr);
    pack->set_config("{}");
    if (cpu) npupack::Handoff::configure(*pack, *cpu);
    if (!pack->load() || (cpu && !cpu->load())) {
        std::printf("LLM init error\n");
        return 1;
    }
    const std::unique_ptr<npupack::Handoff> handoff(cpu ? new npupack::Handoff(*pack, *cpu) : nullptr);
    const npupack::Verdict verdict = cpu ? handoff->self_test(argv[4]) : npupack::self_test(*pack, argv[4]);
    if (!verdict.passed) {
        std::printf("npupack: The self-test failed. %s\n", verdict.problem.c_str());
        return 1;
    }
    std::printf("self-test error = %.4f\nprompt file is %s\n", verdict.error, argv[2]);

    std::ifstream file(argv[2]);
    std::string line;
    std::getline(file, line);
    Llm& writer = cpu ? *cpu : *pack;
    const npupack::Tokens prompt = writer.tokenizer_encode(line);
    const auto start = std::chrono::steady_clock::now();
    if (cpu) {
        const npupack::Reading reading = handoff->read(prompt, &std::cout);
        if (!reading.problem.empty()) {
            std::printf("npupack: The hand-off failed. %s\n", reading.problem.c_str());
            return 1;
        }
    } else {
        writer.response(prompt, &std::cout, nullptr, 0);
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    writer.generate(std::atoi(argv[3]));
    std::printf("\n%s\nprompt tokens num = %zu\ndecode tokens num = %d\nprefill speed = %.2f tok/s\n",
                std::string(33, '#').c_str(), prompt.size(), writer.getContext()->gen_seq_len,
                prompt.size() / seconds.count());
    return writer.getContext()->status == npupack::LlmStatus::INTERNAL_ERROR;
}
#endif  // NPUPACK_MAIN

#endif  // NPUPACK_HPP
