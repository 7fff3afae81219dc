package Regent::Test::Model::Node;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Node, on a Regent::Test::Model::Host.

use List::Util qw(first min);
use Regent::Position 'gtids';
use Regent::Test::Model::Host;
use Regent::Util::Error 'fail';

use Class::Tiny qw(world actor host config servers), { answered_at => 0, highest_number => 0 };

*place = \&Regent::Test::Model::Host::place;
*count = \&Regent::Test::Model::Host::count;
*file  = \&Regent::Test::Model::Host::file;

sub _is_heard  ($self) { return $self->{world}->is_linked($self->{actor}{id}, $self->{host}{id}) }
sub is_ready   ($self) { return $self->{host}{ssh} && $self->{started} }
sub is_working ($self) { return !$self->_is_heard }
sub stop       ($self) { return }

sub feed_addresses ($self) { return '127.0.0.1' }

sub start ($self) {
    return Future->done if $self->is_ready;
    return $self->_ask(sub { @$self{qw(started highest_number)} = (1, $self->{host}{number}) });
}

sub _ask ($self, $action) {
    return $self->{world}->exchange(
        $self->{actor},
        sub {
            fail(unreachable => 'no SSH') if !$self->{host}{ssh};
            return $self->{world}->delay(5)->then(sub { $self->{started} = 0; fail(unreachable => 'SSH timed out') })
                if !$self->_is_heard;
            $self->answered_at($self->{world}->now);
            return Future->wrap(scalar $action->());
        }
    );
}

sub _birth ($channel) {
    return $channel->{relay}->@*
        && $channel->{born} ? { file => place($channel->{file}, 0)->{file}, time => $channel->{born} } : undef;
}

my %VERB = (
    identify => sub ($self, $host, %) { +{ pid => 1, $host->%{'boot_id'}, can_kill => 1, proved => 1 } },
    inspect  =>
        sub ($self, $host, %) { +{ state => $host->{state} eq 'dead' ? 'gone' : 'present', $host->%{'boot_id'} } },
    claim => sub ($self, $host, %args) {
        $host->{number} = $args{number} if $args{number} > $host->{number};
        +{ $host->%{'number'} };
    },
    probe => sub ($self, $host, %args) {
        my ($target) = grep { $_->host->{ip} eq $args{host} } $self->servers->@*;
        $target->probe_from($host->{id}, $args{seconds});
    },
    terminate => sub ($self, $host, %args) {
        fail(lock => 'overtaken') if $args{number} < $host->{number};
        $host->stop;
        +{ state => 'gone' };
    },
    try_binlog => sub ($self, $host, %args) {
        $host->size_of(file($args{from})) >= 0 ? {} : fail(unreadable => 'no such binlog');
    },
    binlog_births => sub ($self, $host, %) {
        my $files = $host->{files};
        +{ births => [map { { file => place($_ + 1, 0)->{file}, time => $files->[$_]{born} } } 0 .. $#$files] };
    },
    place_of => sub ($self, $host, %args) {
        my ($binlog, $applied) = ($host->{binlog}, gtids(\%args, $args{gtids}));
        my $count = (first { !$applied->contains(gtids(\%args, $host->gtid_of($binlog->[$_]))) } 0 .. $#$binlog)
            // @$binlog;
        +{ position => place((first { $host->size_of($_) >= $count } 1 .. $host->{files}->@*), $count) };
    },
    hold_relay_logs => sub ($self, $host, %) {
        my $channel = $host->{channel};
        $self->{held} = { %$channel, relay => [$channel->{relay}->@*] };
        +{ birth => _birth($channel) };
    },
    survey_relay_logs => sub ($self, $host, %) {
        my $channel = $host->{channel};
        +{
            whole => defined $channel->{received} ? place($channel->@{qw(file received)}) : undef,
            birth => _birth($channel)
        };
    },
    relay_end => sub ($self, $host, %) {
        +{ whole => place($self->{held}->@{qw(file received)}) };
    },

    # Every command restarts the server.
    program_start => sub ($self, $host, %) {
        $host->stop(cleanly => 1);
        $self->{world}->after(rand 1.5, sub { $host->start });
        +{};
    },
    program_wait => sub ($self, $host, %) { +{ ended => $host->{state} ne 'dead' } },
    feed_listen  => sub ($self, $host, %args) { $self->{skips_known} = defined $args{applied}; +{ port => 1 } },
    feed_accept  => sub (@) { +{ wanted => 1 } },
    try_login    => sub (@) { +{ grants => ['GRANT REPLICATION SLAVE ON *.* TO repl'] } },
    feed_finish  => sub ($self, $host, %args) {
        fail(unreachable => 'the replica hung up') if !($host->{channel} // {})->{on_feed};
        $host->{channel}{file} = file($args{to});
        +{ sent_to => place($host->{channel}->@{qw(file received)}) };
    },
    map {
        $_ => sub (@) { +{} }
    } qw(release feed_close try_feed was_shut_down),
);

sub call ($self, $verb, %args) {
    return $self->_ask(sub { $VERB{$verb}->($self, $self->{host}, %args) });
}

sub save_extract ($self, $path, %what) {
    return $self->_ask(sub {
        my ($host, $held) = @$self{qw(host held)};
        my ($first, $log, $file) =
            $what{directories} ? (0, $host->{binlog}, scalar $host->{files}->@*) : @$held{qw(first relay file)};
        my $from = count($what{from});
        fail(gap => 'the log does not hold that position')
            if !defined $first
            || $from < $first
            || $from > ($what{directories} ? $host->size_of(file($what{from})) : $first + @$log);
        my $to  = min $first + @$log, $what{until} ? count($what{until}) : ();
        my $end = $what{until} && $to == count($what{until}) ? $what{until} : place($file, $to);
        my $was_cut =
            $host->size_of(file($what{from})) < count({ pos => $what{known_sizes}{ $what{from}{file} } // 4 });
        fail(gap => 'the file once reached further') if $what{directories} && $was_cut;
        $self->{world}{files}{ $self->{actor}{home} . $path } =
            { from => $from, file => file($what{from}), transactions => [@$log[$from - $first .. $to - $first - 1]] };
        return { from => $what{from}, to => $end, transactions => $to - $from, last => $to > $from ? $end : undef };
    });
}

sub send_extract ($self, $path, $) {
    return $self->_ask(sub {
        my ($file, $channel) = ($self->{world}{files}{ $self->{actor}{home} . $path }, $self->{host}{channel});
        fail(unreachable => 'the replica hung up')    if $self->{host}{state} ne 'up' || !$channel->{on_feed};
        return 1                                      if !$file;
        fail(gap => 'the feed does not join the log') if $file->{from} > $channel->{received};
        my @new = $file->{transactions}->@[$channel->{received} - $file->{from} .. $file->{transactions}->$#*];
        $channel->{skips_known} = $self->{skips_known};
        push $channel->{relay}->@*, @new;
        return $channel->{received} += @new;
    });
}

1;
