package Regent::Test::Model::Server;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Server, on a host of Regent::Test::Model::World.

use Regent::Util::Error 'fail';
use Regent::Position 'gtids';
use Regent::Test::Model::World;

use Class::Tiny qw(world actor host config failure);

*place = \&Regent::Test::Model::World::place;
*count = \&Regent::Test::Model::World::count;

sub id                  ($self)    { return $self->{host}{id} }
sub is_local            ($self)    { return 0 }
sub is_silent           ($self)    { return $self->{silent} }
sub is_connected        ($self)    { return ($self->{session} // -1) == $self->{host}{sessions} }
sub is_locked           ($self)    { return $self->is_connected && ($self->{host}{lock} // 0) == $self->{actor} }
sub busy_for            ($self)    { return $self->{busy_since} ? $self->{world}->now - $self->{busy_since} : 0 }
sub silent_for          ($self)    { return $self->busy_for }
sub lock_session        ($self)    { return $self->is_locked ? $self->{locks_taken} : 0 }
sub address             ($self)    { return { host => $self->{host}{ip} } }
sub is_busy             ($self)    { return $self->busy_for }
sub dialect             ($self)    { return $self }
sub dangerous           ($self)    { return $self }
sub can_persist         ($self)    { return 0 }
sub needs_lock_to_block ($self)    { return 0 }
sub keep_alive          ($self)    { return }
sub drop_connection     ($self, $) { return }

sub disconnect ($self) {
    $self->{host}{lock} = undef if $self->is_locked;
    return delete @$self{qw(session busy_since)};
}

sub _is_heard ($self) {
    return $self->{host}{state} ne 'frozen' && $self->{world}->is_linked($self->{actor}{id}, $self->id);
}

sub _lost ($self) { return Future->fail(Regent::Util::Error->new(unreachable => $self->id . ' is not connected')) }

sub _read ($self, $action) {
    return $self->{world}->act(
        $self->{actor},
        sub {
            return $self->_lost                                                          if !defined $self->{session};
            return $self->is_connected ? Future->done(scalar $action->()) : $self->_lost if $self->_is_heard;
            $self->{busy_since} //= $self->{world}->now;
            return $self->{world}->delay(4)->then(sub { $self->disconnect; $self->_lost });
        }
    );
}

sub _change ($self, $action) {
    return $self->_read(sub {
        $self->is_locked
            ? $action->($self->{host}, $self->{host}{channel})
            : fail(lock => 'no lock on ' . $self->id);
    });
}

sub log_in ($self, %) {
    return Future->done if $self->is_connected;
    return $self->{world}->act(
        $self->{actor},
        sub {
            $self->failure(Regent::Util::Error->new(unreachable => 'no connection'));
            return $self->{world}->delay(2)->then(sub { $self->{silent} = 1; $self->_lost }) if !$self->_is_heard;
            $self->{silent} = 0;
            return $self->_lost if $self->{host}{state} ne 'up';
            @$self{qw(session busy_since)} = ($self->{host}{sessions});
            return Future->done;
        }
    );
}

# A session that cannot be heard from times out, and its lock with it.
sub take_lock ($self) {
    return $self->_read(sub {
        my ($host, $world) = @$self{qw(host world)};
        my $holder = $host->{lock};
        my $is_gone =
              !$holder
            || $holder == $self->{actor}
            || $holder->{dead}
            || ($holder->{paused_until} // 0) > $world->now
            || !$world->is_linked($holder->{id}, $self->id);
        return 'another Regent manager' if !$is_gone;
        $self->{session} = ++$host->{sessions} if $holder;
        $host->{lock}    = $self->{actor};
        $self->{locks_taken}++;
        return;
    });
}

sub pulse ($self, $seconds, $) {
    return $self->log_in->then(sub { $self->{world}->delay(2 * $seconds * rand) })->then(sub {
        $self->_read(sub { 1 });
    });
}

sub probe ($self, $seconds) { return $self->probe_from($self->{actor}{id}, $seconds) }

sub probe_from ($self, $origin, $seconds) {
    my ($world, $host) = @$self{qw(world host)};
    my $is_silent = $host->{state} eq 'frozen' || !$world->is_linked($origin, $self->id);
    return $world->delay($seconds)->then_done({ answer => 'silent' }) if $is_silent;
    return Future->done({ answer => 'alive' })                        if $host->{state} eq 'up';

    # Keeps the watch over a deposed primary from filling the history.
    return $world->delay($seconds == 0.5 ? 1 : 0)->then_done({ answer => 'refused' });
}

sub _gtids ($self) {
    my $host = $self->{host};
    return '' if !$self->{world}->gtid;
    return $host->{gtids} //= do {
        my %highest = map { split /:/ } $host->{binlog}->@*;
        join ',', map { "$_:1-$highest{$_}" } sort keys %highest;
    };
}

sub _progress ($self) {
    my $host = $self->{host};
    return {
        binlog    => place(scalar $host->{binlog}->@*),
        read_only => $host->{read_only},
        sealed    => $host->{read_only},
        gtids     => $self->_gtids
    };
}

sub _channels ($self) {
    my $channel = $self->{host}{channel} // return [];
    my $flowing = $self->{world}->is_flowing($self->{host}) && defined $channel->{received} || $channel->{on_feed};
    my $source  = $channel->{source};
    return [
        +{
            $channel->%{qw(host port user by_gtid)},
            name          => '',
            options       => {},
            delay         => 0,
            read_all      => 1,
            source_id     => $source->{server_id},
            source_uuid   => $source->{uuid},
            receiver      => !$channel->{receiving} ? 'stopped'             : $flowing ? 'running' : 'connecting',
            applier       => $channel->{applying}   ? 'running'             : 'stopped',
            gtid_received => $self->{world}->gtid   ? $channel->{relay}[-1] : undef,
            relay         => {},
            map { $_ => defined $channel->{$_} ? place($channel->{$_}) : undef } qw(received executed),
        }
    ];
}

sub observe ($self, %) {
    return $self->_read(sub {
        my ($host, $world) = @$self{qw(host world)};
        return {
            $self->_progress->%*,
            $host->%{qw(server_id uuid started_at)},
            flavor          => 'mysql',
            version         => '8.4.0',
            release         => 80_400,
            gtid_mode       => $world->gtid ? 'ON' : 'OFF',
            binlog_dir      => '/',
            log_bin         => 1,
            log_updates     => 1,
            sync_binlog     => 1,
            flush_at_commit => 1,
            channels        => $self->_channels,
            semisync        => {
                available    => 1,
                waits_alone  => 1,
                timeout      => 2**32,
                wait_point   => 'AFTER_SYNC',
                acks         => 1,
                fallbacks    => 0,
                enabled      => $host->{semisync},
                active       => $host->{semisync},
                acknowledges => $host->{acknowledges},
                clients      => scalar $world->ackers($host),
            },
        };
    });
}

sub progress ($self) {
    return $self->_read(sub { $self->_progress });
}

sub channels ($self, %) {
    return $self->_read(sub { $self->_channels });
}

sub channel ($self, $) {
    return $self->_read(sub { $self->{world}->step; $self->_channels->[0] // fail(refused => 'no longer a replica') });
}

sub applier_is_idle ($self, $channel) {
    return $self->_read(sub { $channel->{executed} && $channel->{executed}{pos} == $channel->{received}{pos} });
}

sub is_writable ($self) {
    return $self->_read(sub { !$self->{host}{read_only} });
}

sub semisync_clients ($self) {
    return $self->_read(sub { scalar $self->{world}->ackers($self->{host}) });
}

sub binlog_sizes ($self) {
    return $self->_read(sub { +{ 'bin.000001' => $self->_progress->{binlog}{pos} } });
}

sub enabled_events ($self) {
    return $self->_read(sub { [] });
}

sub has_events ($self) {
    return $self->_read(sub { 0 });
}

sub sessions ($self) {
    return $self->_read(sub { [] });
}

sub activity ($self) {
    return $self->_read(sub { +{ sessions => [], locked_tables => [] } });
}

sub transactions_after ($self, $position) {
    my $host = $self->{host};
    return $self->_read(
        sub { [grep { /\A$host->{uuid}/ } $host->{binlog}->@[count($position) .. $host->{binlog}->$#*]] });
}

sub start_applier ($self, $) {
    return $self->_change(sub ($host, $channel) { $channel->{applying} = 1 });
}

sub start_applier_afresh ($self, $channel) { return $self->start_applier($channel) }

sub start_receiver ($self, $, %) {
    return $self->_change(sub ($host, $channel) { $channel->{receiving} = 1 });
}

sub start_replication ($self, $) {
    return $self->_change(sub ($host, $channel) { @$channel{qw(receiving applying)} = (1, 1) });
}

sub stop_replication ($self, $) {
    return $self->_change(sub ($host, $channel) { @$channel{qw(receiving applying)} = (0, 0) });
}

sub stop_applier ($self, $) {
    return $self->_change(sub ($host, $channel) { $channel->{applying} = 0 });
}

sub stop_receiver ($self, $, %) {
    return $self->_change(sub ($host, $channel) { $channel->{receiving} = 0 });
}

sub forget_source ($self, $) {
    return $self->_change(sub ($host, $channel) { $host->{channel} = undef });
}

sub point_at ($self, $, %source) {
    return $self->_change(
        sub ($host, $channel) {
            fail(sql => 'replication is running', code => 1198)
                if $channel && ($channel->{receiving} || $channel->{applying});
            my $start  = $source{by_gtid} ? undef : count($source{position});
            my $origin = $self->{world}->host($source{host});
            $host->{channel} = {
                %source{qw(host port user by_gtid)},
                on_feed => !$origin,
                source  => $origin // $channel->{source},
                relay   => [],
                map { $_ => $start } qw(first received executed)
            };
        }
    );
}

sub allow_writes ($self) {
    return $self->_change(
        sub ($host, $) {
            $host->{opened}    = ++$self->{world}{openings} if $host->{read_only};
            $host->{read_only} = 0;
        }
    );
}

# Waits for the commits in flight.
sub forbid_writes ($self, %) {
    my $drained = sub {
        Regent::Util::Async::poll(
            10,
            sub {
                $self->_read(sub { !$self->{host}{waiting}->@* });
            }
        );
    };
    return $self->_change(sub ($host, $) { $host->{read_only} = 1 })->then($drained);
}

sub demote ($self, %) {
    return $self->_change(sub ($host, $) { @$host{qw(read_only waiting)} = (1, []) });
}

sub end_clients ($self, %) {
    return $self->_change(sub ($host, $) { $host->{waiting} = [] });
}

sub set_semisync ($self, $wanted) {
    return $self->_change(sub ($host, $) { $host->{semisync} = $wanted->{enabled} });
}

# These have no effect that the model keeps, beyond needing the lock.
for my $name (
    qw(take_action_lock confirm_lock hold_write_lock prepare_write_lock adopt_own_gtids let_applier_write newest_session unseal become_acker set_number)
    )
{
    no strict 'refs';    ## no critic (ProhibitNoStrict)
    *$name = sub ($self, @) {
        $self->_change(sub (@) { 1 });
    };
}

sub release_write_lock  ($self) { return Future->done }
sub release_action_lock ($self) { return Future->done }

1;
