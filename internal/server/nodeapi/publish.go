package nodeapi

// The body of a publish is the only large one. It is decoded a tensor at a time, so that
// its text is never whole in memory, and nothing past a limit is decoded.

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/limit"
)

var (
	publishBody = access.Body{Bytes: 32 << 20, Growth: 12}
	tensorBody  = access.Body{Bytes: 8 << 10, Items: 64}
)

func readPublish(w http.ResponseWriter, r *http.Request) (req api.ResidentRequest, err error) {
	err = publishBody.Read(w, r, func(body io.Reader) error { return decodePublish(body, &req) })
	return req, err
}

func decodePublish(body io.Reader, req *api.ResidentRequest) error {
	in := limit.NewStream(bufio.NewReaderSize(body, 8<<10))
	var text json.RawMessage
	var tableBytes int64
	readTensor := func() error {
		if len(req.Tensors) == service.MaxTensors {
			return limit.TooLarge("the request", "%d tensors", service.MaxTensors)
		}
		if err := in.Decode(&text); err != nil {
			return err
		}
		var tensor api.Tensor
		if err := tensorBody.DecodeJSON("a tensor", text, &tensor, true); err != nil {
			return err
		}
		if tensor.DType == "" { // Without one it could be far shorter than what it decodes to.
			return errors.New("a tensor has no dtype")
		}
		tableBytes += service.TableBytes(tensor)
		if tableBytes > service.MaxTableBytes {
			return limit.TooLarge("the table of tensors", "%d MiB", service.MaxTableBytes>>20)
		}
		req.Tensors = append(req.Tensors, tensor)
		return nil
	}

	rest := []byte("{") // The other fields, as a small body.
	err := in.Object(func(key string) error {
		if strings.EqualFold(key, "tensors") {
			return in.List(readTensor)
		}
		if err := in.Decode(&text); err != nil {
			return err
		}
		if int64(len(rest)+len(key)+len(text)) > smallBody.Bytes {
			return limit.TooLarge("the request, without its tensors,", "%d KiB", smallBody.Bytes>>10)
		}
		rest = appendField(rest, key, text)
		return nil
	})
	if err != nil {
		return err
	}
	err = in.Skip()
	if err == nil {
		return errors.New("text follows the JSON")
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	return smallBody.DecodeJSON("the request, without its tensors,", append(rest, '}'), req, true)
}

// appendField adds to a JSON object that is still open.
func appendField(object []byte, key string, value []byte) []byte {
	if len(object) > 1 {
		object = append(object, ',')
	}
	quoted, _ := json.Marshal(key) // A string always encodes.
	object = append(object, quoted...)
	object = append(object, ':')
	return append(object, value...)
}
