package Regent::Test::Simulation;

use v5.26;
use warnings;
use experimental 'signatures';

# One seeded history: Regent's real watcher, decisions and operations against a modelled cluster. Something happens
# to the primary (see Simulation::Plots), and a second fault strikes before a random one of the manager's actions.
# Then all is healed, and the promises are checked (see Simulation::Invariants).

use List::Util 'first';
use Regent::Cluster;
use Regent::Config;
use Regent::Config::Parameters 'defaults';
use Regent::Service::Watcher;
use Regent::Test::Model::Host;
use Regent::Test::Model::Node;
use Regent::Test::Model::Rewinding;
use Regent::Test::Model::Routes;
use Regent::Test::Model::Server;
use Regent::Test::Model::Store;
use Regent::Test::Model::World;
use Regent::Test::Simulation::Invariants;
use Regent::Test::Simulation::Plots qw(pick plots second_faults);
use Regent::Util::Async;
use Regent::Util::Json 'from_json';

# `traits` are the plot's; `struck_in` is the operation and the step that the second fault hit.
# A test may fix `plot`, `semisync` and `second_fault`, and in `strikes_at` a pattern of the steps that it may hit.
use Class::Tiny
    qw(seed verbose world plot traits second_fault strikes_at semisync is_mha struck_in is_healed log host_timeout),
    { unwatched_writes => 0, managers => sub { [] }, homes => sub { {} } };

use constant ROUND_TRIP => 0.04;

my %MHA = map { $_ => 0 } qw(seals ends_idle_clients waits_for_blockers refuses_errant moves_semisync moves_events);

# Returns the broken promises.
sub run ($self) {
    srand $self->seed;
    $self->_cast;
    my $world = $self->world($self->_new_world);
    local $Regent::Util::Async::CLOCK = $world;
    my $read_tail = sub ($path, $) { Regent::Test::Model::Rewinding::read_tail($world, $path) };
    local *Regent::Operation::Part::Rewind::read_tail   = $read_tail;
    local *Regent::Operation::Part::RowCheck::read_tail = $read_tail;
    local *Regent::Operation::Part::Rewind::parsed      = \&Regent::Test::Model::Rewinding::parsed;
    local *Regent::Operation::Part::RowCheck::parsed    = \&Regent::Test::Model::Rewinding::parsed;
    local *Regent::Operation::Part::Rewind::inverse_of  = \&Regent::Test::Model::Rewinding::inverse_of;
    local $SIG{__WARN__}                                = sub ($warning) {
        $world->violate('no bug', "Perl warns: $warning") if $warning !~ /lost (?:its returning|a sequence) future/i;
    };

    $self->log(Regent::Util::Log->new(silent => !$self->verbose));
    $self->_play if $self->traits->{starts_at_once};
    $self->start_manager('first');
    $world->run_for(0.1);
    $self->unwatched_writes($world->{writes} // 0);
    $self->start_manager('second') if $self->second_fault =~ /standby/;
    $world->run_for(($self->second_fault =~ /standby/ ? 2.5 : 1) + rand);
    $self->_play if !$self->traits->{starts_at_once};
    $world->after(2 + rand(3) + ($self->traits->{lasts} // 0), sub { $self->_heal });
    Regent::Test::Simulation::Invariants->new(simulation => $self)->check;
    $_->{dead} = 1 for $self->managers->@*;
    return $world->violations->@*;
}

# With a distant manager and nothing else amiss: for how many round trips the plot leaves clients without a primary.
sub count_round_trips ($self, %cluster) {
    srand $self->seed;
    $self->traits({ +{ plots() }->{ $self->plot }->%*, %cluster, size => 3 });
    $self->second_fault('nothing');
    $self->semisync(0);
    my $world = $self->world($self->_new_world);
    local $Regent::Util::Async::CLOCK = $world;
    $world->round_trip(ROUND_TRIP);
    my $cluster = $self->start_manager('first')->{watcher}->cluster;
    $cluster->routes->has_hook(0);
    $world->run_for(3);
    $world->is_quiet(1);

    # Between two rounds, whose statements would come in between.
    my $reading = $cluster->latest_snapshot;
    $world->run_for(2, sub { $cluster->latest_snapshot != $reading });
    $world->run_for(0.3);
    my $has_writer = sub {
        first { $_->{state} eq 'up' && !$_->{read_only} } $world->hosts->@*;
    };
    $self->traits->{play}->($self, $world->hosts->@*);
    $world->run_for(10, sub { !$has_writer->() });
    my $closed_at = $world->now;
    $world->run_for(10, $has_writer);
    $_->{dead} = 1 for $self->managers->@*;
    return sprintf '%.0f', ($world->now - $closed_at) / ROUND_TRIP;
}

sub description ($self) {
    my $world = $self->world;
    my @setup = ($world->flavor, $world->gtid ? 'GTIDs' : 'positions', $self->semisync ? 'semi-sync' : 'asynchronous');
    return sprintf 'seed %d (%s, then %s; %s)', $self->seed, $self->plot, $self->second_fault, join ', ', @setup,
        $self->is_mha ? 'MHA' : (), $self->host_timeout ? 'host_timeout' : ();
}

sub members ($self) {
    return grep { !$_->{is_stranger} } $self->world->hosts->@*;
}

sub living_managers ($self) {
    return grep { !$_->{dead} } $self->managers->@*;
}

# As they were when first written: a rejoin may correct a verdict later.
sub records ($self) {
    return map {
        my $documents = $_;
        map { from_json($documents->{$_}) } sort grep { /\Afirst-history/ } keys %$documents
    } @{ $self->homes }{ sort keys $self->homes->%* };
}

sub tell ($self, $text) { return $self->log->info("*** $text") }

# As an operator's command would.
sub order ($self, $action, %request) {
    my $actor = (first { $_->{watcher}->state ne 'standby' } $self->living_managers) // return;
    local $self->world->{actor} = $actor;
    return $actor->{watcher}->desk->handle({ %request, action => $action })->retain;
}

sub _cast ($self) {
    my %plots = plots;
    my $drawn = pick(map { ($_) x ($plots{$_}{weight} // 1) } sort keys %plots);
    $self->plot($self->plot // $drawn);
    my $traits       = $self->traits($plots{ $self->plot });
    my $semisync     = $traits->{semisync} // pick(0, 1);
    my $second_fault = pick(($traits->{then} // [second_faults])->@*);
    $self->semisync($self->semisync         // $semisync);
    $self->second_fault($self->second_fault // $second_fault);
    $self->host_timeout($self->seed % 3 ? undef : 0.5);
    return $self->is_mha(!$self->semisync && $traits->{suits_mha} && rand() < 0.3);
}

sub _new_world ($self) {
    my $world = Regent::Test::Model::World->new(
        gtid    => $self->traits->{gtid}   // pick(0, 1),
        flavor  => $self->traits->{flavor} // pick(qw(mysql mariadb)),
        on_call => sub ($actor) { $self->_count_call($actor) }
    );
    my $size  = $self->traits->{size} // pick(2, 3, 3, 3, 4, 4);
    my @hosts = map {
        Regent::Test::Model::Host->new($world, $_, acknowledges => $self->semisync, pace => pick(0.3, 0.6, 0.95))
    } 1 .. $size;
    my ($primary, @replicas) = @hosts;
    @$primary{qw(read_only semisync)} = (0, $self->semisync);
    my $by_gtid = !$world->gtid ? '' : $world->flavor eq 'mysql' ? 'auto' : 'slave_pos';
    $_->follow($primary, by_gtid => $by_gtid, position => $primary->end, receiving => 1, applying => 1) for @replicas;
    $world->hosts(\@hosts);
    $world->address($primary->{id});
    $self->{preferred} = pick(@hosts);
    $self->traits->{prepare}->(@hosts) if $self->traits->{prepare};
    $world->step;
    return $world;
}

sub config_of ($self, $host) {
    return {
        defaults()->%*, $host->%{qw(id ip)},
        hostname                       => $host->{ip},
        section                        => $host->{id},
        candidate_master               => $host == $self->{preferred} ? 1 : 0,
        failure_timeout                => 1,
        host_timeout                   => $self->host_timeout,
        ping_interval                  => 1,
        failover_cooldown              => 0,
        repl_password                  => 'x',
        auto_rewind                    => 1,
        repoint_timeout                => 5,
        catch_up_timeout               => 20,
        lock_timeout                   => 12,
        manager_workdir                => '/none',
        master_ip_online_change_script => 'hook',

        # An asynchronous primary that is cut off but alive can only be replaced unfenced, which the promises exclude.
        require_fence => $self->traits->{lives_on} ? 1 : 0,
        ($self->traits->{settings} // {})->%*,
    };
}

sub start_manager ($self, $home) {
    my $world      = $self->world;
    my $actor      = { id => "manager $home", home => $home };
    my @own        = (world => $world, actor => $actor);
    my @configs    = map { $self->config_of($_) } $self->members;
    my $parts      = sub ($config) { (@own, config => $config, host => $world->host($config->{id})) };
    my $new_server = sub ($config) { Regent::Test::Model::Server->new($parts->($config)) };
    my @probed     = map { $new_server->($self->config_of($_)) } $world->hosts->@*;
    my $cluster    = Regent::Cluster->new(
        config     => Regent::Config->new(name => $home, file => $home, servers => \@configs, binlog_servers => []),
        policy     => { $self->is_mha ? (%MHA, publishes_first => 1) : () },
        new_server => $new_server,
        new_node   => sub ($config) { Regent::Test::Model::Node->new($parts->($config), servers => \@probed) },
        routes     => Regent::Test::Model::Routes->new(@own),
        store      => Regent::Test::Model::Store->new(@own, documents => $self->homes->{$home} //= {}),
        log        => $self->log(Regent::Util::Log->new(silent => !$self->verbose, name => $home)),
    );
    $cluster->log->add_listener(
        sub ($level, $text) { $world->violate('no bug', $text) if $text =~ /\Aunexpected| at \S+ line \d/ });
    local $world->{actor} = $actor;
    $actor->{watcher} = Regent::Service::Watcher->new(cluster => $cluster);
    $actor->{running} = $actor->{watcher}->run->on_done(sub (@) { $actor->{dead} = 1 });
    push $self->managers->@*, $actor;
    return $actor;
}

sub _play ($self) {
    $self->{countdown} = int rand($self->strikes_at ? 3 : $self->traits->{calls} // 65);
    $self->tell($self->plot);
    Regent::Test::Simulation::Plots::split_managers($self) if $self->second_fault eq 'split';
    return $self->traits->{play}->($self, $self->world->hosts->@*);
}

# Counts the calls that an operation makes.
sub _count_call ($self, $actor) {
    my $operation = defined $self->{countdown} && $actor->{watcher} && $actor->{watcher}->manager->operation;
    my $kind      = $self->traits->{strikes_in};
    return if !$operation || $kind && $operation->kind !~ /\A(?:$kind)\z/;
    my $step = join ' ', $operation->kind, $operation->record->{step} // 'lock';
    return if $self->strikes_at && $step !~ $self->strikes_at || $self->{countdown}--;
    delete $self->{countdown};
    return if $self->is_healed && !$kind;
    $self->struck_in($step);
    $self->tell($self->second_fault . ' in ' . $self->struck_in);
    return Regent::Test::Simulation::Plots::strike($self, $actor, $operation->record);
}

sub _heal ($self) {
    my $world = $self->world;
    $self->tell('all is healed');
    $world->cuts({});
    $world->{hooks_fail} = 0;
    for my $host ($world->hosts->@*) {
        @$host{qw(ssh pace)} = (1, 0.95);
        $host->start if !$host->{is_gone};
    }
    $self->traits->{heal}->($self, $world->hosts->@*) if $self->traits->{heal};
    return $self->is_healed(1);
}

1;
