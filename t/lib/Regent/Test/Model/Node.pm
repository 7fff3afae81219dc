package Regent::Test::Model::Node;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Node, on a host of Regent::Test::Model::World.

use List::Util 'min';
use Regent::Util::Error 'fail';
use Regent::Test::Model::World;

use Class::Tiny qw(world actor host config servers), { answered_at => 0 };

*place = \&Regent::Test::Model::World::place;
*count = \&Regent::Test::Model::World::count;

sub _is_heard      ($self) { return $self->{world}->is_linked($self->{actor}{id}, $self->{host}{id}) }
sub is_ready       ($self) { return $self->{host}{ssh} && $self->{started} }
sub is_working     ($self) { return !$self->_is_heard }
sub highest_number ($self) { return $self->{number} // 0 }
sub stop           ($self) { return }

sub start ($self) {
    return $self->is_ready
        ? Future->done
        : $self->_ask(sub { @$self{qw(started number)} = (1, $self->{host}{number}) });
}

sub _ask ($self, $action) {
    return $self->{world}->act(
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

my %VERB = (
    identify   => sub ($self, %) { +{ pid   => 1, boot_id => 1, can_kill => 1 } },
    inspect    => sub ($self, %) { +{ state => $self->{host}{state} eq 'dead' ? 'gone' : 'present', boot_id => 1 } },
    try_binlog => sub ($self, %) { +{} },
    release    => sub ($self, %) { +{} },
    feed_close => sub ($self, %) { +{} },
    claim      => sub ($self, %args) {
        fail(lock => 'overtaken') if $args{number} < $self->{host}{number};
        $self->{host}{number} = $args{number};
    },
    probe => sub ($self, %args) {
        my ($target) = grep { $_->host->{ip} eq $args{host} } $self->servers->@*;
        $target->probe_from($self->{host}{id}, $args{seconds});
    },
    terminate => sub ($self, %args) {
        fail(lock => 'overtaken') if $args{number} < $self->{host}{number};
        $self->{world}->stop_server($self->{host});
        +{ state => 'gone' };
    },
    hold_relay_logs => sub ($self, %) {
        my $channel = $self->{host}{channel};
        $self->{held} = { %$channel, relay => [$channel->{relay}->@*] };
    },
    relay_end   => sub ($self, %) { +{ whole => place($self->{held}{received}) } },
    feed_listen => sub ($self, %) { +{ port  => 1 } },
    feed_accept => sub ($self, %) { +{} },
    feed_finish => sub ($self, %) { +{ sent_to => place($self->{host}{channel}{received}) } },
);

sub call ($self, $verb, %args) {
    return $self->_ask(sub { $VERB{$verb}->($self, %args) });
}

sub save_extract ($self, $path, %what) {
    return $self->_ask(sub {
        my ($first, $log) = $what{directories} ? (0, $self->{host}{binlog}) : $self->{held}->@{qw(first relay)};
        my $from = count($what{from});
        fail(gap => 'the log does not hold that position') if $from < $first || $from > $first + @$log;
        my $to = min $first + @$log, $what{until} ? count($what{until}) : ();
        $self->{world}{files}{ $self->{actor}{home} . $path } =
            { from => $from, transactions => [@$log[$from - $first .. $to - $first - 1]] };
        return {
            from         => $what{from},
            to           => place($to),
            transactions => $to - $from,
            last         => $to > $from ? place($to) : undef
        };
    });
}

sub send_extract ($self, $path, $) {
    return $self->_ask(sub {
        my ($file, $channel) = ($self->{world}{files}{ $self->{actor}{home} . $path }, $self->{host}{channel});
        fail(unreachable => 'the replica hung up')            if $self->{host}{state} ne 'up' || !$channel->{on_feed};
        fail(gap         => 'the feed does not join the log') if $file->{from} > $channel->{received};
        my @new = $file->{transactions}->@[$channel->{received} - $file->{from} .. $file->{transactions}->$#*];
        push $channel->{relay}->@*, @new;
        return $channel->{received} += @new;
    });
}

1;
