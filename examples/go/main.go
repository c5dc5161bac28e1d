// A client made of the generated stubs alone. It calls `packcall serve packcall_server.conformance`:
//
//	make -C examples/go && examples/go/build/client 127.0.0.1:50051
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "packcall/v1"
)

const chunkSize = 2 << 20

// A failure is the server's own account of a call. After any other error, the call may have run.
type failure struct{ detail *pb.Error }

func (f failure) Error() string {
	return fmt.Sprintf("%v: %s", f.detail.GetCode(), f.detail.GetMessage())
}

func integer(n int64) *pb.Value { return &pb.Value{Kind: &pb.Value_Int64{Int64: n}} }

// call serves whenever the arguments and the result each fit 4 MiB.
func call(ctx context.Context, client pb.PackcallServiceClient, function string, args ...*pb.Value) (*pb.Value, error) {
	var trailer metadata.MD
	response, err := client.Call(ctx, &pb.CallRequest{Function: function, Args: args}, grpc.Trailer(&trailer))
	detail := &pb.Error{}
	if sent := trailer.Get("packcall-error-bin"); len(sent) == 1 && proto.Unmarshal([]byte(sent[0]), detail) == nil {
		return nil, failure{detail}
	}
	return response.GetResult(), err
}

// An exchange carries one call after another, of any size.
type exchange struct {
	pb.PackcallService_ExchangeClient
}

func open(ctx context.Context, client pb.PackcallServiceClient) (exchange, error) {
	stream, err := client.Exchange(ctx)
	if err != nil {
		return exchange{}, err
	}
	frame, err := exchange{stream}.next()
	if err == nil && frame.GetHello().GetProtocolVersion() != 1 {
		err = errors.New("the server does not speak version 1")
	}
	return exchange{stream}, err
}

func (e exchange) next() (*pb.ExchangeResponse, error) {
	for {
		frame, err := e.Recv()
		switch {
		case frame.GetFailure() != nil:
			// Its full text may follow in chunks, so open another stream for the next call.
			return nil, failure{frame.GetFailure().GetError()}
		case frame.GetGoodbye() != nil:
			return nil, fmt.Errorf("the server left after %d calls", frame.GetGoodbye().GetCallsStarted())
		case frame.GetHeartbeat() == nil:
			return frame, err
		}
	}
}

// send starts a call. The segments in `args` are ranges of `body`.
func (e exchange) send(function string, body []byte, args ...*pb.Value) {
	arguments := &pb.Payload{Values: args, BodySize: int64(len(body))}
	// Send does not say why it failed. The next Recv does.
	err := e.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_Call{Call: &pb.Call{Function: function, Arguments: arguments}}})
	for begin := 0; err == nil && begin < len(body); begin += chunkSize {
		end := begin + chunkSize
		if end > len(body) {
			end = len(body)
		}
		chunk := &pb.Chunk{Segment: &pb.Segment{Begin: int64(begin), End: int64(end)}, Data: body[begin:end]}
		err = e.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_Chunk{Chunk: chunk}})
	}
}

// body reads the chunks that follow a payload.
func (e exchange) body(payload *pb.Payload) ([]byte, error) {
	if payload.GetTreeSize() != 0 {
		return nil, errors.New("this example takes no values that outgrow a frame")
	}
	var body []byte
	for int64(len(body)) < payload.GetBodySize() {
		frame, err := e.next()
		if err != nil {
			return nil, err
		}
		if chunk := frame.GetChunk(); chunk == nil || chunk.GetSegment().GetBegin() != int64(len(body)) {
			return nil, errors.New("the body's next chunk did not come")
		}
		body = append(body, frame.GetChunk().GetData()...)
	}
	return body, nil
}

func (e exchange) double(elements []float32) ([]float32, error) {
	body := make([]byte, 4*len(elements))
	for i, element := range elements {
		binary.LittleEndian.PutUint32(body[4*i:], math.Float32bits(element))
	}
	e.send("scale", body, &pb.Value{Kind: &pb.Value_Tensor{Tensor: &pb.Tensor{
		// With no Code, these would be read as integers.
		Dtype:   &pb.DType{Code: pb.TypeCode_TYPE_CODE_FLOAT, Bits: 32},
		Shape:   []int64{int64(len(elements))},
		Content: &pb.Tensor_Segment{Segment: &pb.Segment{End: int64(len(body))}},
	}}})
	frame, err := e.next()
	if err != nil {
		return nil, err
	}
	payload := frame.GetResult().GetPayload()
	if body, err = e.body(payload); err != nil {
		return nil, err
	}
	// The sender chooses whether a tensor's bytes go in the body.
	if len(body) == 0 {
		body = payload.GetValues()[0].GetTensor().GetData()
	}
	doubled := make([]float32, len(body)/4)
	for i := range doubled {
		doubled[i] = math.Float32frombits(binary.LittleEndian.Uint32(body[4*i:]))
	}
	return doubled, nil
}

func (e exchange) count(stop int64) (items []int64, err error) {
	e.send("count", nil, integer(stop))
	for {
		frame, err := e.next()
		if err != nil || frame.GetResult() != nil {
			return items, err
		}
		for _, item := range frame.GetItems().GetPayload().GetValues() {
			items = append(items, item.GetInt64())
		}
		// One credit after Iteration and one after each item: the last lets the generator find its end.
		_ = e.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_Credit{Credit: &pb.Credit{Items: 1}}})
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: client HOST:PORT")
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	connection := must(grpc.Dial(os.Args[1], grpc.WithInsecure()))
	defer connection.Close()
	client := pb.NewPackcallServiceClient(connection)

	fmt.Println("add(1, 2) =", must(call(ctx, client, "add", integer(1), integer(2))).GetInt64())

	var failed failure
	if _, err := call(ctx, client, "fail"); errors.As(err, &failed) {
		fmt.Println("fail() raised", failed.detail.GetKind()+":", failed.detail.GetMessage())
	}

	stream := must(open(ctx, client))
	elements := make([]float32, 16<<20)
	for i := range elements {
		elements[i] = float32(i)
	}
	doubled := must(stream.double(elements))
	fmt.Printf("scale() gave %d MiB, which end in %.0f\n", len(doubled)>>18, doubled[len(doubled)-1])

	fmt.Println("count(3) gave", must(stream.count(3)))
}
