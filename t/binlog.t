#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use List::Util 'maxstr';
use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Node::Feed::Stream;
use Regent::Node::Logs;
use Regent::Position::File qw(position reaches);
use Regent::Test::Binlog;

sub random_source (%options) {
    my $source = Regent::Test::Binlog->new(%options)->add_transaction;
    rand() < 0.15 ? $source->rotate : $source->add_transaction for 1 .. 25;
    return $source->add_transaction;
}

sub extract ($logs, %args) {
    my $reply = $logs->extract(%args);
    my $bytes = $reply->{payload};
    $bytes .= ($reply = $logs->extract_more(id => $reply->{id}))->{payload} until $reply->{summary};
    return { $reply->{summary}->%*, bytes => $bytes };
}

sub from_binlog ($source, $files, %args) {
    return extract(Regent::Node::Logs->new, directories => [$source->write_to(my $keep = tempdir, $files)], %args);
}

sub from_relay ($source, $files, %args) {
    my ($logs, $newest) = (Regent::Node::Logs->new, maxstr keys %$files);
    $logs->hold_relay_logs(
        directory => $source->write_to(my $keep = tempdir, $files),
        applier   => position($newest, 4),
        executed  => $source->end,
        received  => $source->end
    );
    return extract($logs, %args);
}

# The transaction events that a replica would get from the feed, given in pieces of random size.
sub fed ($wanted, @extracts) {
    my $stream = Regent::Node::Feed::Stream->new(wanted => $wanted, sequence => 1, server_id => 1);
    my $input  = join '', map { length $_->{bytes} ? substr $_->{bytes}, 4 : '' } @extracts;
    my ($wire, $payload, $events) = ('', '', '');
    $wire .= $stream->packets_for(substr $input, 0, 1 + rand(length $input > 1e6 ? 1e6 : 200), '') while length $input;
    $stream->finish($extracts[-1]{to});
    while (length $wire) {
        my $length = unpack('V', substr $wire, 0, 4, '') & 0xffffff;
        $payload .= substr $wire, 0, $length, '';
        next if $length == 0xffffff;
        $events .= substr $payload, 1 if unpack('x5 C', $payload) !~ /\A(?:4|15)\z/;
        $payload = '';
    }
    return $events;
}

sub bytes_of (@transactions) {
    return join '', map { $_->{bytes} } @transactions;
}

subtest 'any stretch of a binlog or a relay log reaches the replica byte for byte' => sub {
    my @wrong;
    for my $seed (1 .. 150) {
        srand $seed;
        my $source = random_source(unnumbered => $seed > 100);
        my @all    = $source->transactions;
        my ($from, $middle) = sort { $a <=> $b } map { int rand $#all } 1, 2;
        my $read =
            $seed % 2
            ? sub (@args) { from_binlog($source, $source->files, @args) }
            : sub (@args) { from_relay($source, $source->relay_files, @args) };
        my @chain = (
            $from < $middle ? $read->(from => $all[$from]{end}, until => $all[$middle]{end}) : (),
            $read->(from => $all[$middle]{end})
        );
        my $wanted = $from + int rand $#all - $from;
        push @wrong, $seed
            if grep({ $_->{problem} } @chain)
            || fed($all[$wanted]{end}, @chain) ne bytes_of(@all[$wanted + 1 .. $#all]);
    }
    is_deeply \@wrong, [], 'for every seed';
};

subtest 'damage gives an error and a true prefix, never a wrong stream' => sub {
    my ($extracted, @wrong, @silent) = (0);
    for my $seed (1 .. 400) {
        srand $seed;
        my $source = random_source();
        my ($first, @rest) = $source->transactions;
        my $is_relay = $seed % 2;
        my %files    = ($is_relay ? $source->relay_files : $source->files)->%*;
        my $name     = (sort keys %files)[rand keys %files];
        my $offset   = int rand length $files{$name};
        my $damage   = (qw(flip cut remove))[$seed % 3];
        if    ($damage eq 'flip') { vec($files{$name}, 8 * $offset + rand 8, 1) ^= 1 }
        elsif ($damage eq 'cut')  { $files{$name} = substr $files{$name}, 0, $offset }
        else                      { delete $files{$name} }

        my $extract = eval { ($is_relay ? \&from_relay : \&from_binlog)->($source, \%files, from => $first->{end}) };
        push @wrong, "$seed: $@" if !$extract && !ref $@ && %files;
        next         if !$extract;
        $extracted++ if $extract->{transactions};
        push @wrong, $seed
            if $extract->{transactions}
            && fed($first->{end}, $extract) ne bytes_of(@rest[0 .. $extract->{transactions} - 1]);

        # A log that is short at its very end looks like a crash; the manager compares it with what it knows.
        my $is_last = $name eq maxstr $name, keys %files;
        push @silent, "$seed: $damage $name"
            if $extract->{transactions} < @rest && !$extract->{problem} && !($is_last && $damage ne 'flip');
    }
    cmp_ok $extracted, '>', 200, 'most damaged logs still give something';
    is_deeply \@wrong,  [], 'what is extracted is right';
    is_deeply \@silent, [], 'and what is left out is reported';
};

subtest 'no reader passes over the end of a file that it has not seen' => sub {
    srand 3;
    my $source = Regent::Test::Binlog->new->add_transaction->add_transaction;
    my ($first, $second) = $source->transactions;
    $source->rotate->add_transaction;

    my $event = \&Regent::Test::Binlog::event;
    my $head =
          "\xfebin"
        . $event->(15, Regent::Test::Binlog::format_body(), 0, 2)
        . $event->(4, pack('Q<', $second->{end}{pos}) . 'bin.000001', 0);
    my $late = from_relay(
        $source,
        { 'relay.000001' => $head, 'relay.000002' => $source->relay_files(0)->{'relay.000002'} },
        from => $first->{end}
    );
    like $late->{problem}, qr/does not continue from/, 'a relay log that began after the last transaction of a binlog';

    my %files = $source->files->%*;
    substr($files{'bin.000001'}, $first->{end}{pos}) = '';
    my $short =
        from_binlog($source, \%files, from => $first->{end}, known_sizes => { 'bin.000001' => $second->{end}{pos} });
    like $short->{problem}, qr/but once reached/, 'a binlog that a reboot cut between two transactions';
};

subtest 'the feed refuses what does not join up' => sub {
    srand 1;
    my $source = random_source();
    my @all    = $source->transactions;
    my $piece  = sub ($from, $until) {
        from_binlog($source, $source->files, from => $all[$from]{end}, until => $all[$until]{end});
    };
    my $error = sub (@args) {
        eval { fed(@args); 'fed' } // "$@";
    };
    like $error->($all[1]{end}, $piece->(2, 5)), qr/the events go on at/, 'a start after the replica';
    like $error->($all[1]{end}, $piece->(1, 3), $piece->(4, 6)), qr/the events go on at/, 'a hole between extracts';
    like $error->({ $all[2]{start}->%*, pos => $all[2]{start}{pos} + 27 }, $piece->(1, 5)), qr/inside a transaction/,
        'a position inside a transaction';
    my $cut = $piece->(1, 5);
    like $error->($all[1]{end}, { %$cut, bytes => substr $cut->{bytes}, 0, -5 }), qr/truncated/, 'a truncated extract';
};

subtest 'events around the packet limit' => sub {
    for my $payload (0xffffff - 1, 0xffffff, 0xffffff + 1) {
        my $source = Regent::Test::Binlog->new;
        my $start  = $source->end;
        my $bytes  = $source->_append(33, 'gtid') . $source->_append(40, 'z' x ($payload - 24));
        ok fed($start, from_binlog($source, $source->files, from => $start)) eq $bytes, "a payload of $payload bytes";
    }
};

subtest 'the work does not grow with the logs' => sub {
    my $bytes_read = sub { (path('/proc/self/io')->slurp =~ /rchar: (\d+)/)[0] };
    srand 2;
    my $source = Regent::Test::Binlog->new;
    $source->add_transaction(100_000) for 1 .. 200;
    my $from = ($source->transactions)[-2]{end};
    for my $case ([binlog => \&from_binlog, $source->files], [relay => \&from_relay, $source->relay_files(0)]) {
        my $before = $bytes_read->();
        is $case->[1]->($source, $case->[2], from => $from)->{transactions}, 1,
            "the last transaction of a 20 MB $case->[0] log";
        cmp_ok $bytes_read->() - $before, '<', 1_500_000, 'is found without reading the rest';
    }
};

done_testing;
