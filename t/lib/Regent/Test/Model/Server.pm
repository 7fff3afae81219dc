package Regent::Test::Model::Server;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Server, on a Regent::Test::Model::Host.

use List::Util qw(first max);
use Regent::Position::File 'position_text';
use Regent::Util::Error 'fail';
use Regent::Test::Model::Host;
use Regent::Test::Model::Rewinding;

use Class::Tiny qw(world actor host config failure),
    { rewinding => sub ($self) { Regent::Test::Model::Rewinding->new(server => $self) } };
use Future::Utils 'repeat';

*place = \&Regent::Test::Model::Host::place;
*count = \&Regent::Test::Model::Host::count;

sub id           ($self) { return $self->{host}{id} }
sub is_local     ($self) { return 0 }
sub is_silent    ($self) { return $self->{silent} }
sub is_connected ($self) { return ($self->{session} // -1) == $self->{host}{sessions} }

sub is_locked ($self) {
    return $self->{locks_taken} && $self->is_connected && ($self->{host}{lock} // 0) == $self->{actor};
}
sub busy_for            ($self)    { return $self->{busy_since} ? $self->{world}->now - $self->{busy_since} : 0 }
sub silent_for          ($self)    { return $self->busy_for }
sub lock_session        ($self)    { return $self->is_locked ? $self->{locks_taken} : 0 }
sub address             ($self)    { return { host => $self->{host}{ip} } }
sub is_busy             ($self)    { return $self->busy_for }
sub dialect             ($self)    { return $self }
sub dangerous           ($self)    { return $self }
sub can_persist         ($self)    { return 0 }
sub needs_lock_to_block ($self)    { return $self->{host}->is_mariadb }
sub keep_alive          ($self)    { return }
sub drop_connection     ($self, $) { return }

sub disconnect ($self) {
    @{ $self->{host} }{qw(lock acting)} = () if $self->is_locked;
    return delete @$self{qw(session busy_since)};
}

sub _is_heard ($self) {
    return $self->{host}{state} ne 'frozen' && $self->{world}->is_linked($self->{actor}{id}, $self->id);
}

sub _lost ($self) { return Future->fail(Regent::Util::Error->new(unreachable => $self->id . ' is not connected')) }

# The control connection takes one statement at a time.
sub reading ($self, $action) {
    return $self->reading_beside($action) if !$self->{world}->round_trip;
    my $turn = ($self->{last} // Future->done)->followed_by(sub (@) { $self->reading_beside($action) });
    return ($self->{last} = $turn->retain)->without_cancel;
}

sub reading_beside ($self, $action) {
    return $self->{world}->exchange(
        $self->{actor},
        sub {
            return $self->_lost                                                          if !defined $self->{session};
            return $self->is_connected ? Future->done(scalar $action->()) : $self->_lost if $self->_is_heard;
            $self->{busy_since} //= $self->{world}->now;
            return $self->{world}->delay(4)->then(sub { $self->disconnect; $self->_lost });
        }
    );
}

sub changing ($self, $action) {
    return $self->reading(sub {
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
sub _is_gone ($self, $holder) {
    my $world = $self->{world};
    return 1 if !$holder || $holder->{dead} || !$world->is_linked($holder->{id}, $self->id);
    return $world->is_suspended($holder) && $world->now > $holder->{paused_since} + 1;
}

sub take_lock ($self) {
    return $self->reading(sub {
        my ($host, $holder) = ($self->{host}, $self->{host}{lock});
        return 'another Regent manager' if !$self->_is_gone($holder) && $holder != $self->{actor};
        $self->{session}        = ++$host->{sessions} if $holder;
        @$host{qw(lock acting)} = ($self->{actor}, 0);
        $self->{locks_taken}++;
        return;
    });
}

sub take_action_lock ($self, $) {
    return $self->changing(sub ($host, $) { $host->{acting} = 1 });
}

sub release_action_lock ($self) { return Future->done($self->is_locked && ($self->{host}{acting} = 0)) }

sub show_unfinished ($self) {
    return $self->reading(sub { $self->{host}{unfinished} = $self->{actor} });
}

sub rivals ($self) {
    return $self->reading(sub {
        my $host = $self->{host};
        my ($holds, $waits) = map { !$self->_is_gone($_) && $_ != $self->{actor} } @$host{qw(lock unfinished)};
        return { holds => $holds, acts => $holds && $host->{acting}, waits => $waits };
    });
}

# With distance, the news of a crash takes half a round trip.
sub _distant_pulse ($self, $seconds) {
    my $world = $self->{world};
    my $end   = $world->now + $seconds;
    my $look  = sub (@) { $world->delay(0.001)->then_done($self->{host}{state} ne 'up' || $world->now > $end) };
    return (repeat { $look->() } until => sub ($turn) { $turn->result })->then(sub (@) {
        $self->{host}{state} eq 'up'
            ? Future->done
            : $world->delay($world->round_trip / 2)->then(sub (@) { $self->_lost });
    });
}

sub pulse ($self, $seconds, $) {
    return $self->_distant_pulse($seconds) if $self->{world}->round_trip;
    return $self->log_in->then(sub { $self->{world}->delay(2 * $seconds * rand) })->then(sub {
        $self->reading(sub { 1 });
    });
}

sub probe ($self, $seconds) {
    my $way = $self->{world}->round_trip ? $self->{world}->delay($self->{world}->round_trip) : Future->done;
    return $way->then(sub (@) { $self->probe_from($self->{actor}{id}, $seconds) });
}

sub probe_from ($self, $origin, $seconds) {
    my ($world, $host) = @$self{qw(world host)};
    my $is_lost = !$world->is_linked($origin, $self->id);
    return $world->delay($seconds)->then_done({ answer => 'silent', host_is_silent => $is_lost })
        if $is_lost || $host->{state} eq 'frozen';
    return Future->done({ answer => 'alive' }) if $host->{state} eq 'up';

    # Keeps the watch over a deposed primary from filling the history.
    return $world->delay($seconds == 0.5 ? 1 : 0)->then_done({ answer => 'refused' });
}

sub _progress ($self) {
    my $host = $self->{host};
    return {
        binlog    => $host->end,
        read_only => $host->{read_only},
        sealed    => $host->{read_only} && !($host->is_mariadb && ($host->{channel} // {})->{applying}) ? 1 : 0,
        map { $_ => $host->gtids } qw(gtids gtid_applied)
    };
}

sub _channels ($self) {
    my $host        = $self->{host};
    my $channel     = $host->{channel} // return [];
    my $source      = $channel->{source};
    my $flowing     = $host->is_flowing($source) || $channel->{on_feed};
    my $shows_gtids = $host->is_mariadb ? $channel->{by_gtid} && !$channel->{hides_received} : $self->{world}->gtid;
    my %place =
        map { $_ => scalar $host->place_in_source($_) } qw(received executed);
    return [
        +{
            $channel->%{qw(host port user by_gtid)}, %place,
            name           => '',
            options        => {},
            delay          => 0,
            filters        => '',
            read_all       => 1,
            relay          => {},
            source_id      => $channel->{is_adrift}  ? 0         : $source->{server_id},
            source_uuid    => $host->is_mariadb      ? undef     : $source->{uuid},
            receiver       => !$channel->{receiving} ? 'stopped' : $flowing ? 'running' : 'connecting',
            receiver_error => $channel->{error}
                && { code => $channel->{error}, text => 'the source lacks that position' },
            applier => $channel->{applying} ? 'running' : 'stopped',
            gtid_received => $shows_gtids ? $host->text_of($channel->{relay}) : '',
            $channel->{hides_received} ? (received => undef) : (),
        }
    ];
}

sub observe        ($self, %) { return $self->_observe('reading') }
sub observe_beside ($self)    { return $self->_observe('reading_beside') }

sub _observe ($self, $way) {
    return $self->$way(sub {
        my ($host, $world) = @$self{qw(host world)};
        return {
            $self->_progress->%*,
            $host->%{qw(started_at flush_at_commit)},
            server_id       => $host->{borrowed_id} // $host->{server_id},
            uuid            => $host->is_mariadb ? undef : $host->{uuid},
            relay_log_purge => 1,
            clock           => int $world->now,
            flavor          => $world->flavor,
            version         => '8.4.0',
            release         => 80_400,
            gtid_mode       => $world->gtid ? 'ON' : 'OFF',
            binlog_dir      => '/',
            log_bin         => 1,
            log_updates     => 1,
            sync_binlog     => 1,
            channels        => $self->_channels,
            semisync        => {
                available       => 1,
                waits_alone     => 1,
                timeout         => 2**32,
                wait_point      => 'AFTER_SYNC',
                acks            => 1,
                fallbacks       => 0,
                enabled         => $host->{semisync},
                active          => $host->{semisync},
                can_acknowledge => 1,
                acknowledges    => $host->{acknowledges},
                acknowledging   => $host->is_acknowledging,
                clients         => scalar $host->ackers,
            },
        };
    });
}

sub progress ($self) {
    return $self->reading(sub { $self->_progress });
}

sub channels ($self, %) {
    return $self->reading(sub { $self->_channels });
}

sub channel ($self, $) {
    return $self->reading(sub { $self->{world}->step; $self->_channels->[0] // fail(refused => 'no longer a replica') }
    );
}

sub applier_is_idle ($self, $channel) {
    return $self->reading_beside(
        sub { my $own = $self->{host}{channel}; ($own->{executed} // 0) == ($own->{received} // 0) });
}

sub is_writable ($self) {
    return $self->reading(sub { !$self->{host}{read_only} });
}

sub semisync_clients ($self) {
    return $self->reading(sub { scalar $self->{host}->ackers });
}

sub binlog_sizes ($self) {
    my $host = $self->{host};
    return $self->reading(sub {
        +{ map { place($_, $host->size_of($_))->@{qw(file pos)} } 1 .. $host->{files}->@* };
    });
}

sub is_closed_file ($self, $name, $) {
    return $self->reading(
        sub { $self->{host}{files}[Regent::Test::Model::Host::file({ file => $name }) - 1]{is_closed} });
}

sub current_gtids ($self) {
    return $self->reading(sub { $self->{host}->gtids });
}

sub obstacle ($self, @) {
    return $self->reading(
        sub { ($self->{host}{locked_until} // 0) > $self->{world}->now ? 'a backup holds a lock' : '' });
}

sub row_lock_obstacle  ($self)    { return Future->done('') }
sub missing_privileges ($self, @) { return Future->done([]) }
sub hung_up_at         ($self)    { return }
sub own_ids            ($self)    { return }
sub slowness           ($self)    { return 0 }
sub stored_password    ($self, @) { return Future->done('x') }

sub read_settings ($self) { return $self->observe }
sub client_port   ($self) { return Future->done(1) }

sub replica_ids ($self) {
    return $self->reading(sub { [map { $_->{server_id} } $self->{host}->ackers] });
}

sub set_number ($self, $name, $value) {
    return $self->changing(sub ($host, $) { $name ne 'server_id' || ($host->{borrowed_id} = $value) });
}

sub enabled_events ($self) {
    return $self->reading(sub { [] });
}

sub has_events ($self) {
    return $self->reading(sub { 0 });
}

sub sessions ($self) {
    return $self->reading(sub { [] });
}

sub activity ($self) {
    return $self->reading(sub { +{ sessions => [], locked_tables => [] } });
}

sub transactions_after ($self, $position, %options) {
    my $host  = $self->{host};
    my $later = sub {
        my $file  = Regent::Test::Model::Host::file($position);
        my $start = max count($position), $file > 1 ? $host->size_of($file - 1) : 0;
        return
            grep { $host->{binlog}[$_]{origin} == $host->{server_id} xor $options{replicated} }
            $start .. $host->{binlog}->$#*;
    };
    my $place_of = sub ($index) {
        return position_text(place(scalar(first { $index < $host->size_of($_) } 1 .. $host->{files}->@*), $index));
    };
    return $self->reading(sub { [map { $place_of->($_) } $later->()] });
}

sub _threads ($self, $verb, $keeps_relay_log, @threads) {
    return $self->changing(
        sub ($host, $channel) {
            return $verb eq 'stop_threads' || fail(sql => 'it is no replica', code => 1200) if !$channel;

            # See Regent::Server::Dialect::MariaDB::keep_relay_log_sql.
            my $is_stopped = !$channel->{receiving} && !$channel->{applying};
            $channel->{by_gtid} = ''
                if $keeps_relay_log && $host->is_mariadb && $is_stopped && $self->_channels->[0]{received};
            return $host->$verb(@threads);
        }
    );
}

sub leaves_gtids_to_start ($self, $channel) {
    return $self->{host}->is_mariadb && $channel->{by_gtid} && $channel->{received} && !grep { $_ ne 'stopped' }
        @$channel{qw(receiver applier)};
}

sub start_applier        ($self, $)        { return $self->_threads(start_threads => 1, 'applying') }
sub start_applier_afresh ($self, $)        { return $self->_threads(start_threads => 0, 'applying') }
sub start_receiver    ($self, $, %options) { return $self->_threads(start_threads => !$options{afresh}, 'receiving') }
sub start_replication ($self, $)           { return $self->_threads(start_threads => 0, qw(receiving applying)) }
sub stop_replication  ($self, $)           { return $self->_threads(stop_threads  => 0, qw(receiving applying)) }
sub stop_applier      ($self, $)           { return $self->_threads(stop_threads  => 0, 'applying') }
sub stop_receiver     ($self, $, %)        { return $self->_threads(stop_threads  => 0, 'receiving') }

sub point_at ($self, $, %source) {
    return $self->changing(
        sub ($host, $channel) {
            fail(sql => 'replication is running', code => 1198)
                if $channel && ($channel->{receiving} || $channel->{applying});
            fail(sql => 'there is no position', code => 1064) if !$source{by_gtid} && !$source{position};
            my $origin = $self->{world}->host($source{host});
            return $host->follow(
                $origin // $channel->{source}, %source{qw(host port user)},
                by_gtid  => $source{by_gtid} // '',
                on_feed  => !$origin,
                position => $source{by_gtid} ? undef : $source{position}
            );
        }
    );
}

sub allow_writes ($self) {
    return $self->changing(sub ($host, $) { $host->open_for_writes });
}

sub forget_source ($self, $) {
    return $self->changing(sub ($host, $channel) { $host->{channel} = undef });
}

# Waits for a backup's lock, and for the commits in flight.
sub forbid_writes ($self, %) {
    my $is_drained = sub {
        my $is_so = sub { !$self->{host}{waiting}->@* && ($self->{host}{locked_until} // 0) < $self->{world}->now };
        return $self->{world}->round_trip ? Future->done($is_so->()) : $self->reading($is_so);
    };
    return $self->changing(sub ($host, $) { $host->{read_only} = 1 })
        ->then(sub (@) { Regent::Util::Async::poll(10, $is_drained) });
}

sub demote ($self, %) {
    return $self->changing(sub ($host, $) { @$host{qw(read_only waiting)} = (1, []) });
}

sub end_clients ($self, %) {
    return $self->changing(sub ($host, $) { $host->{waiting} = [] });
}

sub set_semisync ($self, $wanted) {
    return $self->changing(sub ($host, $) { $host->{semisync} = $wanted->{enabled} });
}

sub become_acker ($self, %) {
    return $self->changing(sub ($host, $) { $host->{acknowledges} = 1 });
}

sub commit_rewind ($self)         { return $self->rewinding->commit }
sub reset_gtids   ($self, $gtids) { return $self->rewinding->reset_gtids($gtids) }

# These have no effect that the model keeps, beyond needing the lock.
for my $name (qw(confirm_lock prepare_write_lock adopt_own_gtids let_applier_write newest_session unseal flush_logs)) {
    no strict 'refs';    ## no critic (ProhibitNoStrict)
    *$name = sub ($self, @) {
        $self->changing(sub (@) { 1 });
    };
}

sub hold_write_lock ($self, %options) {
    return $self->needs_lock_to_block || !$options{seal} ? $self->confirm_lock : Future->done;
}
sub release_write_lock ($self) { return Future->done }

1;
