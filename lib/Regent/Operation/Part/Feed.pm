package Regent::Operation::Part::Feed;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The manager's side of the feed: refills a drained replica's relay log from extracts.

use Exporter 'import';
use Regent::Cluster;
use Regent::Observe::Snapshot 'FEED_USER';
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async    qw(background delay failure_of now poll);
use Regent::Util::Error    qw(error_kind error_text fail);

our @EXPORT_OK = qw(feed roll_back_fragment);

use constant { RETRY_SECONDS => 5, LOGIN_SECONDS => 2.5, GLANCE_SECONDS => 0.1 };

# Options that would keep a receiver from the feed, each with the value that turns it off.
my %PLAIN = (BIND => '', NETWORK_NAMESPACE => '', COMPRESSION_ALGORITHMS => 'uncompressed');

# Resolves to the end of the last transaction that the replica has now received, or undef if it needed none.
# $grounds are the gate's, for discarding its relay log.
async sub feed ($replica, $channel, $extracts, $grounds = { drained => 1 }) {
    my @extracts = @$extracts;
    shift @extracts
        while @extracts
        && !$extracts[0]{growing}
        && (!$extracts[0]{last} || reaches($channel->{executed}, $extracts[0]{last}));
    return undef if !@extracts;    ## no critic (ProhibitExplicitReturnUndef)

    my $node   = $replica->node;
    my $no_ssh = await failure_of($node->start);
    fail(feed => error_text($no_ssh)) if $no_ssh;
    my $sent_to = eval { await _send($replica, $channel, \@extracts, $grounds) };
    my $error   = $@;
    $error ||= await failure_of(_await_receipt($replica, $sent_to));
    my $now = await $replica->channel;
    await $replica->server->stop_receiver($now);
    background($node->call('feed_close')->else_done);
    die $error if $error && error_kind($error) =~ /\A(?:bug|cancelled|corrupt|discard|gap|lock|store)\z/;
    fail(feed => error_text($error)) if $error;
    return $sent_to;
}

# The workers of MySQL 5.7 wait a minute for the rest of a half-received transaction, and cannot be killed. They do
# roll it back if their source restarts, so the feed pretends that.
async sub roll_back_fragment ($replica, $channel, $goal) {
    my ($server, $node) = ($replica->server, $replica->node);
    my ($port,   $user) = await _listen($replica, address => '127.0.0.1', restart_at => $goal->{whole});
    await $replica->gate->point_receiver_at(
        $replica->id, $channel,
        HOST                   => '127.0.0.1',
        PORT                   => $port,
        USER                   => $user,
        SSL                    => 0,
        SSL_VERIFY_SERVER_CERT => 0
    );
    await _admit($replica, sub { $replica->gate->start_receiver($replica->id, $channel, 'feed') });
    await $node->call(feed_restart => format => $goal->{format});
    my $has_seen_it = async sub {
        my $now = await $replica->channel;
        return $now->{relay}{file} ne $channel->{relay}{file} && await $server->applier_is_idle($now);
    };
    await poll(5, $has_seen_it);
    await $server->stop_receiver($channel);
    return await $node->call('feed_close');
}

async sub _listen ($replica, %more) {
    my ($saved, $token) = ($replica->saved, FEED_USER . Regent::Cluster::random_token());
    my $listener = await $replica->node->call(
        feed_listen => $replica->row->%{qw(flavor version gtid_mode compresses)},
        token       => $token,
        server_id   => $saved->{source_id},
        uuid        => $saved->{source_uuid},
        %more
    );
    return ($listener->{port}, $token);
}

# Has $start start the receiver, and waits for its login.
async sub _admit ($replica, $start) {
    my $accept   = sub () { $replica->node->call(feed_accept => seconds => GLANCE_SECONDS) };
    my $accepted = background($accept->());
    await $start->();
    my ($reply, $deadline) = (await($accepted), now + LOGIN_SECONDS);
    until ($reply->{wanted}) {
        my $error = (await $replica->channel)->{receiver_error};
        fail(connection => 'it did not log in to the feed: ' . ($error ? $error->{text} : $reply->{problem}))
            if $error || now > $deadline;
        $reply = await $accept->();
    }
    return;
}

async sub _connect_at ($replica, $address, $from, $grounds) {
    my $saved    = $replica->saved;
    my $progress = await $replica->server->progress;
    my ($port, $token) = await _listen(
        $replica,
        address => $address,
        applied => $saved->{by_gtid} ? $progress->{gtid_applied} : undef,
        domains => { only => $saved->{options}{DO_DOMAIN_IDS}, but => $saved->{options}{IGNORE_DOMAIN_IDS} }
    );
    my %options = (
        %PLAIN{ grep { $saved->{options}{$_} } keys %PLAIN },
        SSL                    => 0,
        SSL_VERIFY_SERVER_CERT => 0,
        CONNECT_RETRY          => 1
    );
    await $replica->point_at(
        $grounds,
        host     => $address,
        port     => $port,
        user     => $token,
        position => $from,
        options  => \%options
    );
    return await _admit($replica, sub { $replica->gate->start_replication($replica->id, $saved, 'feed') });
}

# Tries each address in turn, again and again for a while. Until a login, the feed has sent nothing that could be lost.
async sub _connect ($replica, $from, $grounds) {
    my @addresses = $replica->node->feed_addresses;
    my ($deadline, $tries) = (now + RETRY_SECONDS, 0);
    while (my $error = await failure_of(_connect_at($replica, $addresses[$tries++ % @addresses], $from, $grounds))) {
        die $error
            if error_kind($error) !~ /\A(?:connection|unreachable)\z/ || !$replica->node->is_ready || now > $deadline;
        await $replica->server->stop_receiver(await($replica->channel), source_hangs => 1);
        await $replica->server->stop_replication($replica->saved);
        await delay(0.5) if $tries % @addresses == 0;
    }
    return;
}

async sub _send ($replica, $channel, $extracts, $grounds) {
    my $node = $replica->node;

    # If the feed starts after the replica's position, an extract without transactions has vouched for the stretch between.
    my $from = reaches($channel->{executed}, $extracts->[0]{from}) ? $channel->{executed} : $extracts->[0]{from};
    await _connect($replica, $from, $grounds);
    for my $extract (@$extracts) {
        await $node->send_extract(@$extract{qw(path growing)});
    }
    my $final = $extracts->[-1]{growing} ? await $extracts->[-1]{growing} : $extracts->[-1];
    return (await $node->call(feed_finish => to => $final->{to}))->{sent_to} // $from;
}

async sub _await_receipt ($replica, $sent_to) {
    my $has_all = async sub {
        my $channel = await $replica->channel;
        return 1 if reaches($channel->{received}, $sent_to);
        my $error = $channel->{receiver_error} or return 0;
        fail(feed => "its receiver rejected the feed with error $error->{code}: $error->{text}");
    };
    await poll(60, $has_all) or fail(timeout => 'it did not take in the feed up to ' . position_text($sent_to));
    return;
}

1;
