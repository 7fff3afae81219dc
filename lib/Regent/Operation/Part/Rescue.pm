package Regent::Operation::Part::Rescue;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Collects the transactions that replicas lack, as extracts in the manager's directory.
#
# record->{extracts} is one chain, from `base` (where the winner stood) to `collected`. A replica that is further
# behind gets a chain of its own up to `base`, after the new primary has opened.

use List::Util 'first';
use Regent::Config;
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Error    qw(error_kind error_text fail);

# `replicas` are the frozen Regent::Operation::Part::Replica objects, whose relay logs may serve.
# `on_growing` is called, once, with a large extract that is still being written.
use Class::Tiny qw(cluster record on_growing), { replicas => sub { [] } };

sub restart_at ($self, $position) {
    my $record = $self->record;
    @$record{qw(base collected end extracts lead_ins)} = ($position, $position, $position, [], []);
    return;
}

# A manager that takes over through etcd has the record, but not the files.
sub forget_lost_files ($self) {
    my $record = $self->record;
    my @files  = map { $_->{path} } map { @$_ } $record->{extracts} // (), ($record->{lead_ins} // [])->@*;
    return if !grep { !$self->cluster->store->has_file($_) } @files;
    return $self->restart_at($record->{position} ? $record->{end} : undef);
}

# Reads on from the end of the chain, as far as any log goes. Resolves to the number of transactions gained.
async sub extend ($self) {
    my $record   = $self->record;
    my $extracts = await $self->_gather($record->{collected}, undef);
    my $gained   = 0;
    for my $extract (@$extracts) {
        push $record->{extracts}->@*, $extract;
        $record->{collected} = $extract->{to};
        $gained += $extract->{transactions};
    }
    $record->{end} = $record->{collected} if reaches($record->{collected}, $record->{end});
    return $gained;
}

# Resolves to the number of transactions that the old primary's binlog has gained after the end. They are kept in a
# file, but the record stays as it is: replicas are attached by it.
async sub count_later ($self) {
    my $record = $self->record;
    my %trial  = (%$record, extracts => [], host => { $record->{host}->%*, binlog => 1 });
    my $gained = await ref($self)->new(cluster => $self->cluster, record => \%trial)->extend;
    $record->{files} = $trial{files};
    return $gained;
}

# The extracts that lead from a position to the end, with no gap.
async sub extracts_from ($self, $position) {
    my $record = $self->record;
    return $record->{extracts} if reaches($position, $record->{base});

    my $lead_in = first { reaches($position, $_->[0]{from}) } $record->{lead_ins}->@*;
    if (!$lead_in) {
        $lead_in = await $self->_gather($position, $record->{base});
        my $reached = @$lead_in ? $lead_in->[-1]{to} : $position;
        fail(
            gap => sprintf 'no log has the transactions from %s to %s (%s)',
            position_text($reached), position_text($record->{base}),
            join('; ', $self->{problems}->@*) || 'no host can be reached over SSH'
        ) if compare_positions($reached, $record->{base});
        push $record->{lead_ins}->@*, $lead_in;
    }
    return [@$lead_in, $record->{extracts}->@*];
}

# Where a replica stands in the old primary's binlog, going by its GTIDs.
sub place_of ($self, $row) {
    my $record = $self->record;
    my $file   = ($record->{last_seen}{binlog} // $record->{host}{newest} // {})->{file};
    return Future->done(undef) if !$record->{host}{binlog} || !$file;
    my $gtids = $row->{channel}{by_gtid} eq 'slave_pos' ? $row->{gtid_applied} : $row->{gtids};
    return $self->cluster->node($record->{primary})->call(
        place_of  => directories => $record->{host}{directories},
        server_id => $record->{source_id},
        file      => $file,
        flavor    => $row->{flavor},
        gtids     => $gtids
    )->then(sub ($found) {
        Future->done($found->{position});
    })->else_done(undef);
}

sub problems ($self) { return ($self->{problems} // [])->@* }

# A source that has a gap may still serve after another has bridged it, so all are tried again after each gain.
async sub _gather ($self, $from, $until) {
    my (@extracts, %tried_at);
    $self->{problems} = [];
    while (!$until || !reaches($from, $until)) {
        my $source = first {
            ($tried_at{ $_->{name} } // '') ne position_text($from) && !($_->{limit} && reaches($from, $_->{limit}))
        } $self->_sources;
        last if !$source;
        my $extract = await $self->_read($source, $from, $until);
        if ($extract && compare_positions($extract->{to}, $from) > 0) {
            push @extracts, $extract;
            $from = $extract->{to};
        }
        $tried_at{ $source->{name} } = position_text($from);
    }
    return \@extracts;
}

sub _sources ($self) {
    my ($cluster, $record) = ($self->cluster, $self->record);
    my @binlog     = (server_id => $record->{source_id});
    my @replicas   = grep { !$record->{foreign}{ $_->id } } $self->replicas->@*;
    my %known_size = map  { $_->{file} => $_->{pos} } sort { compare_positions($a, $b) }
        grep { defined } map { $_->row->{channel}{received} } @replicas;
    my @donors = sort { compare_positions($b->row->{channel}{received}, $a->row->{channel}{received}) }
        grep { $_->held } @replicas;
    return (
        $record->{host}{binlog}
        ? {
            name    => "the binlog of $record->{primary}",
            node    => $cluster->node($record->{primary}),
            is_tail => 1,
            where   => [@binlog, directories => $record->{host}{directories}, known_sizes => \%known_size]
            }
        : (),
        map({ {
                name  => 'the relay log of ' . $_->id,
                node  => $_->node,
                limit => $_->row->{channel}{received},
                where => []
        } } @donors),
        map { {
            name  => 'the binlog server ' . $_->config->{section},
            node  => $_,
            where => [@binlog, directories => [Regent::Config::binlog_directories($_->config)]]
        } }
            grep { $_->is_ready } $cluster->binlog_nodes->@*,
    );
}

async sub _read ($self, $source, $from, $until) {
    my $record  = $self->record;
    my $path    = sprintf '%s/%s-%d.binlog', $self->cluster->config->state_directory, $record->{id}, ++$record->{files};
    my $written = Future->new;
    my $tell = sub { (delete $self->{on_growing} // return)->({ path => $path, from => $from, growing => $written }) };
    my $saving = $source->{node}->save_extract(
        $path, $source->{where}->@*,
        from  => $from,
        until => $until,
        $until ? () : (on_growing => $tell)
    );
    my $extract = eval { await $saving->on_ready($written) };
    my $error   = $@;
    die $error if !$extract && error_kind($error) =~ /\A(?:bug|store)\z/;

    my $problem = $extract ? $extract->{problem} : error_text($error);
    push $self->{problems}->@*, "$source->{name}: $problem" if $problem;
    $record->{tail} = { complete => $problem ? 0 : 1, problem => $problem, to => $extract && $extract->{to} }
        if $source->{is_tail} && !$until;
    return $extract && { %$extract, path => $path, source => $source->{name} };
}

1;
