#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The web process against clients that misbehave. The test itself stands in for the supervisor and the watcher.

use lib 't/lib';
use Cpanel::JSON::XS 'decode_json';
use HTTP::Tiny;
use IO::Select;
use IO::Socket::IP;
use Path::Tiny 'tempdir';
use POSIX '_exit';
use Socket qw(AF_UNIX SOCK_STREAM SOL_SOCKET SO_LINGER);
use Test::More;
use Regent::Decide::Status 'unknown_status';
use Regent::Service::Control;
use Regent::Test::Case 'scenario';
use Regent::Test::Records 'write_records';
use Regent::Test::Util qw(end_process patience wait_until);
use Regent::Util::Json 'to_json';
use Regent::Web;

local $SIG{PIPE} = 'IGNORE';
my $directory = tempdir;
my $stderr    = $directory->child('stderr')->touch;
my $token     = 'a-token-of-some-length';
my $listener  = IO::Socket::IP->new(LocalHost => '127.0.0.1', Listen => 64);
my $watcher   = Regent::Service::Control::socket_in("$directory", 'Local', Listen => 64, Timeout => patience);
my $result    = { unknown_status('app', 'watching', 'a stand-in')->%*, servers => [] };
socketpair my $supervisor, my $web_end, AF_UNIX, SOCK_STREAM, 0 or die $!;
syswrite $supervisor, to_json({ app => { directory => "$directory" } }) . "\n";

my $pid = fork // die $!;
if (!$pid) {
    close $supervisor;
    open STDERR, '>>', "$stderr" or _exit(1);
    _exit(Regent::Web->serve($listener, $web_end, $token, 4));
}
END { local $? = $?; end_process($pid) }

sub get ($path) {
    return HTTP::Tiny->new(no_proxy => '127.0.0.1')->get('http://127.0.0.1:' . $listener->sockport . $path);
}

sub client_saying ($text) {
    my $client = IO::Socket::IP->new(PeerHost => '127.0.0.1', PeerPort => $listener->sockport) // die $@;
    syswrite $client, $text;
    return $client;
}

sub next_question () {
    my $question = $watcher->accept // die "the watcher was not asked\n";
    readline $question;
    return $question;
}

sub answer ($question, $answer = { result => $result }) {
    syswrite $question, to_json($answer) . "\n";
    return close $question;
}

sub has_input ($socket) { return scalar IO::Select->new($socket)->can_read(0) }

sub is_closed ($client) { return has_input($client) && !sysread $client, my $ignored, 65_536 }

wait_until 'the web process answers', sub { get('/')->{success} };

scenario 'a client hangs up before its answer' => sub {
    my @requests = (
        map({ "GET $_ HTTP/1.1\r\n\r\n" } qw(/api/clusters /api/clusters/app /metrics /health/app/primary/db1)),
        "POST /api/clusters/app/pause HTTP/1.1\r\nAuthorization: Bearer $token\r\n\r\n",
    );
    for my $answer ({ result => $result }, { error => [refused => 'no'] }) {
        for my $request (@requests) {
            my $client   = client_saying($request);
            my $question = next_question;
            shutdown $client, 1;
            wait_until 'Regent has seen it', sub { is_closed($client) };
            answer($question, $answer);
            get('/') for 1, 2;
        }
    }
    is $stderr->slurp, '', 'nothing is said about it';
};

scenario 'the history is read without the watcher, in pages' => sub {
    my @ids  = write_records($directory, 25);
    my $page = sub ($query) {
        my $found = decode_json(get("/api/clusters/app/history$query")->{content});
        [(map { $_->{id} } ($found->{operations} // [])->@*), $found->{next_before}];
    };
    is_deeply $page->(''),                        [@ids[5 .. 24], $ids[5]], 'the last 20';
    is_deeply $page->("?before=$ids[5]"),         [@ids[0 .. 4],  undef],   'those before them';
    is_deeply $page->("?before=$ids[5]&limit=1"), [@ids[4, 4]], 'a shorter page';
    is get("/api/clusters/app/history?$_")->{status}, 400, "$_ is refused" for qw(limit=5000 limit=x before=x);
    ok !has_input($watcher), 'the watcher was never asked';
    close next_question while has_input($watcher);
};

scenario 'many readers share their questions' => sub {
    kill STOP => $pid;
    my @waiting = map { client_saying("GET /api/clusters/app HTTP/1.1\r\n\r\n") } 1 .. 30;
    kill CONT => $pid;
    my $questions = 0;
    wait_until 'all are answered', sub {
        $questions += answer(next_question) while has_input($watcher);
        !grep { !has_input($_) } @waiting;
    };
    cmp_ok $questions, '<', 30, 'the watcher is asked less often than the web';
};

scenario 'a client that resets its connection, or speaks no HTTP' => sub {
    my $client   = client_saying("GET /api/clusters HTTP/1.1\r\n\r\n");
    my $question = next_question;
    setsockopt $client, SOL_SOCKET, SO_LINGER, pack 'ii', 1, 0;
    close $client;
    get('/');
    answer($question);
    for my $nonsense ("\x16\x03\x01\e[2J\r\n\r\n", "GET /api/clusters/%ff%1b HTTP/1.0\r\n\r\n") {
        like readline(client_saying($nonsense)), qr/ 40[04] /, 'it is refused';
    }
    is $stderr->slurp, '', 'and nothing is said about it';
};

scenario 'a client that never finishes its request' => sub {
    my $upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AA==";
    my %client  = (
        'a header'         => client_saying("GET / HTTP/1.1\r\nX-Slow: "),
        'a first line'     => client_saying('GET /'),
        'a body'           => client_saying("POST /api/clusters/app/pause HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"),
        'a second request' => client_saying("GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nX-Slow: "),
        'a WebSocket'      => client_saying("GET /api/clusters/nowhere HTTP/1.1\r\n$upgrade\r\n\r\n"),
    );
    my $drip = sub {
        delete @client{ grep { is_closed($client{$_}) } keys %client };
        syswrite $_, 'x' for values %client;
        !%client;
    };
    ok get('/')->{success}, 'holds up no other';
    my $order    = client_saying("POST /api/clusters/app/switch HTTP/1.1\r\nAuthorization: Bearer $token\r\n\r\n");
    my $question = next_question;
    $client{'one that is later than an order'} = client_saying('GET /');
    eval { wait_until 'all are closed', $drip };
    is_deeply [sort keys %client], [], 'and is closed';
    answer($question);
    like readline($order), qr/ 200 /, 'while a long operation keeps its client';
};

done_testing;
