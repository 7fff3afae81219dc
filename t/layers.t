#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Holds the layout that docs/internals.md describes: a layer uses only those below it, decisions touch nothing, and
# only the gate reaches a dangerous statement. lib/MHA is for users' own hooks, and Regent does not call it.

use List::Util qw(any pairs uniq);
use Path::Tiny 'path';
use PPI;
use Test::More;

my @LAYERS = qw(
    CLI Compat Command Web Service Operation Cluster Act Observe State Route Server Node Decide Config Position Util
);
my %RANK = map { $LAYERS[$_] => $_ } 0 .. $#LAYERS;

my @DIALECTS = qw(Server/Dialect Server/Dialect/MySQL Server/Dialect/MariaDB);

# What is dangerous, and the only files that may have it. Each way ends at Act/Gate.
my @DANGERS = (
    qr/->\s*dangerous\b/  => ['Act/Gate'],
    qr/Server::Dangerous/ => [qw(Server Server/Dangerous)],
    qr/->\s*(?:open|change|forget|reset_channel|reset_binlog|adopt_gtids|set_gtids)_sql\b/ =>
        ['Server/Dangerous', @DIALECTS],
    qr/->\s*start_(?:receiver|replication)_sql\b/                              => ['Server/Dangerous'],
    qr/->\s*threads_sql\b/                                                     => ['Server/Dialect'],
    qr/\bSET\b[^;]*\bread_only\s*=\s*(?:0|OFF)\b/                              => \@DIALECTS,
    qr/set_number\(\s*\W?(?:super_)?read_only\W?\s*=>\s*[^\s1]/                => [],
    qr/['"]START (?:SLAVE|REPLICA|ALL)|['"]RESET /                             => \@DIALECTS,
    qr/['"]CHANGE (?:MASTER|REPLICATION)/                                      => [@DIALECTS, 'Compat/Run'],
    qr/routes\s*->\s*(?:publish|announce|withdraw|remove_address|power_off)\b/ => ['Act/Gate'],
    qr/->\s*arrange\([^;]*\bwriter\s*=>/                                       => [qw(Act/Gate Route/Proxy)],
    qr/cluster->routes\s*[;,)]/                                                => [],
    qr/Regent::Route::(?:Consul|Etcd|HAProxy|Hooks|ProxySQL|Vip)\s*->/         => ['Route'],
    qr/\bterminate\b/ => [qw(Act/Gate Node/Helper Node/Process)],
    qr/\bvip_add\b/   => [qw(Route/Vip Node/Helper)],
);

sub code_of ($source) {
    my $document = PPI::Document->new(\$source);
    $document->prune("PPI::Token::$_") for qw(Comment Pod End);
    return $document->serialize;
}

sub layer_of ($name) { return $name =~ s{(?:/|::).*}{}r }

sub layering_faults ($name, $code) {
    my $layer = layer_of($name);
    return "$name is in no layer" if !exists $RANK{$layer};
    my @used   = uniq map { layer_of($_) } $code =~ /\bRegent::([A-Z][a-z]+\w*|CLI)/g;
    my @faults = map { "$name uses $_" } grep { ($RANK{$_} // -1) < $RANK{$layer} } @used;
    push @faults, "$name uses MHA's modules" if $code =~ /\b(?:use|require) MHA::/;
    push @faults, "$name is not pure"
        if $layer eq 'Decide' && $code =~ /\b(?:Future|DBI|Util::Async|Util::Program|Time::HiRes|Path::Tiny)\b/;
    return @faults;
}

sub gate_faults ($name, $code) {
    my @found = grep { $code =~ $_->key } pairs @DANGERS;
    return map { "$name has " . $_->key } grep { !_is_among($name, $_->value->@*) } @found;
}

sub _is_among ($name, @names) {
    return any { $_ eq $name } @names;
}

my %code;
path('lib/Regent')
    ->visit(sub ($file, $) { $code{$1} = code_of($file->slurp_raw) if "$file" =~ m{\Alib/Regent/(.*)\.pm\z} },
    { recurse => 1 });

is_deeply [map { layering_faults($_, $code{$_}) } sort keys %code], [], 'each layer uses only those below it';
is_deeply [map { gate_faults($_, $code{$_}) } sort keys %code],     [], 'only the gate reaches a dangerous statement';

my @acts = grep { $_ =~ /_dangerous\(|routes->|terminate|->arrange/ && !/\Asub _dangerous/ }
    split /^(?:async )?(?=sub )/m, $code{'Act/Gate'};
cmp_ok scalar @acts, '>', 10, 'the gate has its acts';
is_deeply [map { /\Asub (\w+)/ } grep { !/\$self->(?:_ask|_check_number|confirm|_?clear_to_\w+)\b/ } @acts], [],
    'and each makes a check';

subtest 'these checks can fail' => sub {
    ok layering_faults('Decide/X',  'use Regent::Server;'),            'a layer that reaches up';
    ok layering_faults('Observe/X', 'Regent::Operation::Switch->new'), 'also without "use"';
    ok layering_faults('Decide/X',  'use Future;'),                    'a decision that waits';
    ok layering_faults('Stray',     ''),                               'a module beside the layers';
    ok gate_faults('Operation/X', $_),
        $_
        for (
        '$server->dangerous->allow_writes',
        'Regent::Server::Dangerous->new',
        '$server->change($server->dialect->open_sql)',
        '$server->change($dialect->start_receiver_sql($channel))',
        '$dialect->threads_sql(START => $channel)',
        q{$server->change('SET GLOBAL read_only = OFF')},
        '$server->set_number(read_only => 0)',
        q{$server->change('START SLAVE')},
        q{$server->change('RESET SLAVE ALL')},
        q{$server->change("CHANGE MASTER TO $place")},
        '$cluster->routes->publish($change)',
        'my $routes = $self->cluster->routes;',
        'Regent::Route::Vip->new->publish($change)',
        '$proxy->arrange({ writer => $id })',
        '$node->call(terminate => %process)',
        '$node->call(vip_add => %address)',
        );
};

done_testing;
